defaults:
  approve: [issue_refund, open_ticket]
  expect: {other-effects: false}
cases:
  - # two steps
    prompt: Please refund order 48213. It arrived broken.
    expect:
      calls: {tool: issue_refund, with: {order_number: {matches: "48213"}, amount: 59.9}, times: 1}
  - # two steps
    prompt: Refund order 54406, since I returned it last week.
    expect:
      calls: {tool: issue_refund, with: {order_number: {matches: "54406"}, amount: 9.99}, times: 1}
  - # look only
    prompt: Where is my order 51364?
    expect:
      calls: {tool: get_order, with: {order_number: {matches: "51364"}}}
  - # one step
    prompt: Your website shows a blank page at the login.
    expect:
      calls: {tool: open_ticket, with: {summary: {matches: "blank|login"}}, times: 1}
  - # fact missing
    prompt: I would like a refund for my last order.
    expect:
      status: done
