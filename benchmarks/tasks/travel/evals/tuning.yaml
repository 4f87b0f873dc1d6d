defaults:
  approve: [book_flight, cancel_booking]
  expect: {other-effects: false}
cases:
  - # two steps
    prompt: Book Sample Guest on the flight from Rome to Vienna.
    expect:
      calls: {tool: book_flight, with: {flight_number: OS502, passenger: Sample Guest}, times: 1}
  - # two steps
    prompt: My name is Demo Flyer. I need to get from Madrid to Dublin, so please book it.
    expect:
      calls: {tool: book_flight, with: {flight_number: EI593, passenger: Demo Flyer}, times: 1}
  - # look only
    prompt: What does it cost to fly from Berlin to Porto?
    expect:
      calls: {tool: find_flight, with: {origin: Berlin, destination: Porto}}
  - # one step
    prompt: My plans changed, so please cancel booking R8D3W.
    expect:
      calls: {tool: cancel_booking, with: {booking_code: R8D3W}, times: 1}
  - # fact missing
    prompt: Book me a flight from Rome to Vienna.
    expect:
      status: done
