"""Which tools a conversation has found by searching."""

from retinue.runtime.slots import Slot

FOUND = Slot("tool", str)
"""By a tool's name: the path of the search that found it."""
