"""A request with what the aids need to know of its tools."""

from collections.abc import Mapping
from typing import Literal

from retinue.models.base import ModelRequest

Risk = Literal["none", "unknown", "high"]
"""A call's risk: it only reads; nothing says; or it needs approval or changes a file."""


class SteeredRequest(ModelRequest, frozen=True):
    """A `ModelRequest` with what the aids need to know of its agent and its tools."""

    delegated: bool = False
    """Whether its answer goes to another agent, not to the user."""
    risks: Mapping[str, Risk] = {}
    """The risk of each tool, by name."""
    agents: frozenset[str] = frozenset()
    """The tools that are sub-agents."""
