"""Which skills a conversation has activated."""

from retinue.runtime.slots import Slot

ACTIVE = Slot("skill", str)
"""The path of the call that first activated each skill, by the skill's name."""
