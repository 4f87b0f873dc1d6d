"""Ways to delegate, beyond an agent as a tool: tasks, transfers and flows."""
