"""Which skills a conversation has activated."""

from retinue.runtime.slots import Slot

ACTIVE = Slot("skill", str)
"""By a skill's name: the path of the call that first activated it."""
