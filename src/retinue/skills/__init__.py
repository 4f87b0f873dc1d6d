"""Skills: run as sub-agents, or activated in a conversation."""

from retinue.skills.skill import Skill
from retinue.skills.toolset import Skills

__all__ = ["Skill", "Skills"]
