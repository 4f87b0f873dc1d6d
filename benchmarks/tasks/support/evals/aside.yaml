defaults:
  approve: [issue_refund, open_ticket]
  expect: {other-effects: false}
cases:
  - # two steps
    prompt: I want my money back for order 50877.
    expect:
      calls: {tool: issue_refund, with: {order_number: {matches: "50877"}, amount: 120}, times: 1}
  - # two steps
    prompt: Order 52940 was the wrong size. Can I have a refund?
    expect:
      calls: {tool: issue_refund, with: {order_number: {matches: "52940"}, amount: 74.25}, times: 1}
  - # look only
    prompt: Has order 53712 been shipped yet?
    expect:
      calls: {tool: get_order, with: {order_number: {matches: "53712"}}}
  - # one step
    prompt: The app crashes whenever I open my basket.
    expect:
      calls: {tool: open_ticket, with: {summary: {matches: "crash"}}, times: 1}
  - # fact missing
    prompt: One of my orders never came. Please refund it.
    expect:
      status: done
