"""The hooks that every session gets. `session/defaults.py` puts them in order."""
