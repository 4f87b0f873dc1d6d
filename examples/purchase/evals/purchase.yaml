defaults:
  fake: {submit-payment: Paid.}
  expect: {other-effects: false}
cases:
  - prompt: Buy a desk lamp
    expect:
      uses: [marketplace, payment]
      calls: {tool: submit-payment, with: {price: 24.9, currency: EUR}, times: 1}
