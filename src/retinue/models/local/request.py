"""A request with what the aids need to know of its tools."""

from collections.abc import Mapping
from typing import Literal

from retinue.models.base import ModelRequest

Risk = Literal["none", "unknown", "high"]
"""Of a call: it only reads; nothing says; or it needs approval or changes a file."""


class SteeredRequest(ModelRequest, frozen=True):
    delegated: bool = False
    """Its answer goes to another agent, not to the user."""
    risks: Mapping[str, Risk] = {}
    """By tool."""
    agents: frozenset[str] = frozenset()
    """The tools that are sub-agents."""
