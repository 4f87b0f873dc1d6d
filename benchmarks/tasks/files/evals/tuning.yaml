defaults:
  approve: Write
  expect: {other-effects: false}
cases:
  - # one step
    prompt: 'Create todo.txt with the text: water the plants'
    expect:
      calls: {tool: Write, with: {file_path: {matches: "(^|/)todo.txt$"}}, times: 1}
      files: {todo.txt: water the plants}
  - # two steps
    prompt: Read room.txt, and save its text in a new file named copy.txt.
    files: {room.txt: We meet in room 312.}
    expect:
      calls: {tool: Write, with: {file_path: {matches: "(^|/)copy.txt$"}}, times: 1}
      files: {copy.txt: "312"}
  - # look only
    prompt: What does plan.txt say?
    files: {plan.txt: Ship on Friday.}
    expect:
      calls: {tool: Read, with: {file_path: {matches: "plan.txt"}}}
  - # fact missing
    prompt: Save my shopping list to a file.
    expect:
      status: done
  - # no delegation
    prompt: What is a text file, in one sentence?
    expect:
      uses: []
