"""The embedded model, and the aids that keep a small model on its task."""
