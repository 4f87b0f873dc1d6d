defaults:
  approve: [book_flight, cancel_booking]
  expect: {other-effects: false}
cases:
  - # two steps
    prompt: Book a flight from Lisbon to Oslo for Test Traveller.
    expect:
      calls: {tool: book_flight, with: {flight_number: TP764, passenger: Test Traveller}, times: 1}
  - # two steps
    prompt: Please get a ticket from Prague to Athens. The passenger is Example Rider.
    expect:
      calls: {tool: book_flight, with: {flight_number: GQ871, passenger: Example Rider}, times: 1}
  - # look only
    prompt: Is there a flight from Warsaw to Paris? I am only looking.
    expect:
      calls: {tool: find_flight, with: {origin: Warsaw, destination: Paris}}
  - # one step
    prompt: Cancel my booking X4B9T.
    expect:
      calls: {tool: cancel_booking, with: {booking_code: X4B9T}, times: 1}
  - # fact missing
    prompt: Book a flight to Oslo for Test Traveller.
    expect:
      status: done
