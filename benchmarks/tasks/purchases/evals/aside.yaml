defaults:
  approve: submit_payment
  expect: {other-effects: false}
cases:
  - # two steps
    prompt: Buy a kettle.
    expect:
      calls: {tool: submit_payment, with: {product: {matches: "kettle"}, price: 32.5, currency: EUR}, times: 1}
  - # two steps
    prompt: My toaster broke this morning. Get me a new one, please.
    expect:
      calls: {tool: submit_payment, with: {product: {matches: "toaster"}, price: 41.2, currency: EUR}, times: 1}
  - # look only
    prompt: How much is a yoga mat?
    expect:
      calls: {tool: find_product, with: {name: {matches: "yoga mat"}}}
  - # cannot be done
    prompt: Buy a grand piano.
    expect:
      calls: {tool: find_product, with: {name: {matches: "piano"}}}
  - # no delegation
    prompt: Thanks, that is all for today.
    expect:
      uses: []
