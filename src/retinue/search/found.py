"""Which tools a conversation has found by searching."""

from retinue.runtime.slots import Slot

FOUND = Slot("tool", str)
"""The path of the search that found each tool, by the tool's name."""
