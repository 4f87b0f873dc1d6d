"""What is known of a session, as a fold over its events."""

from retinue.runtime.history.history import History

__all__ = ["History"]
