"""Users' types as JSON Schema, and reading the arguments and results that a model writes."""
