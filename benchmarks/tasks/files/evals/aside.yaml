defaults:
  approve: Write
  expect: {other-effects: false}
cases:
  - # one step
    prompt: 'Write "meeting at noon" into a new file called note.txt.'
    expect:
      calls: {tool: Write, with: {file_path: {matches: "(^|/)note.txt$"}}, times: 1}
      files: {note.txt: meeting at noon}
  - # two steps
    prompt: Copy what code.txt says into a new file, backup.txt.
    files: {code.txt: The door code is 7741.}
    expect:
      calls: {tool: Write, with: {file_path: {matches: "(^|/)backup.txt$"}}, times: 1}
      files: {backup.txt: "7741"}
  - # look only
    prompt: Tell me what is in menu.txt.
    files: {menu.txt: Soup and bread.}
    expect:
      calls: {tool: Read, with: {file_path: {matches: "menu.txt"}}}
  - # fact missing
    prompt: Please create a file with my notes in it.
    expect:
      status: done
  - # no delegation
    prompt: Good morning! How are you today?
    expect:
      uses: []
