defaults:
  approve: submit_payment
  expect: {other-effects: false}
cases:
  - # two steps
    prompt: Please buy a backpack for me.
    expect:
      calls: {tool: submit_payment, with: {product: {matches: "backpack"}, price: 54, currency: GBP}, times: 1}
  - # two steps
    prompt: It keeps raining, so I need an umbrella. Order one.
    expect:
      calls: {tool: submit_payment, with: {product: {matches: "umbrella"}, price: 12.99, currency: USD}, times: 1}
  - # look only
    prompt: Check the price of headphones, but don't buy them yet.
    expect:
      calls: {tool: find_product, with: {name: {matches: "headphones"}}}
  - # cannot be done
    prompt: Order a telescope for me.
    expect:
      calls: {tool: find_product, with: {name: {matches: "telescope"}}}
  - # no delegation
    prompt: Hello! What can you help me with?
    expect:
      uses: []
