"""Finding and listing skills, agents or tools, when there are too many to show a model."""
