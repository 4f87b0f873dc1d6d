"""A conversation as an application sees it: running it, following it and reading it back."""
