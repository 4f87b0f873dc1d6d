"""What one user turn may use, over the whole tree and across resumes."""

from dataclasses import dataclass, fields
from math import inf

from retinue.errors import ConfigError


@dataclass(frozen=True, slots=True)
class Limits:
    """The most that one user turn may use, over the whole tree and across resumes."""

    requests: int = 500
    """Model requests."""
    tokens: float = inf
    """Input and output tokens together."""
    dollars: float = inf
    seconds: float = inf
    """Running time, which leaves out pauses."""
    depth: int = 4
    """Levels of sub-agents below the main agent."""
    agents: int = 100
    """Sub-agents started."""
    concurrent_requests: int = 32
    concurrent_tools: int = 64
    transfers: int = 10
    """Times that one conversation changes hands."""
    result_characters: int = 50_000
    """The length of a result above which a model reads it in pages."""
    tool_timeout: float = 600
    """The timeout in seconds for a tool that sets none of its own."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            least = -1 if field.name in ("depth", "agents") else 0
            if type(value) not in (int, field.type) or not value > least:
                kind = "number" if field.type is float else "whole number"
                raise ConfigError(f"The limit {field.name} must be a positive {kind}: {value!r}.")
