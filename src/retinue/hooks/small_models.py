"""Telling a small model's aids what they need to know of the tools."""

from msgspec.structs import asdict

from retinue.messages import Reply
from retinue.models import ModelRequest
from retinue.models.local.request import Risk, SteeredRequest
from retinue.runtime.agent import Agent
from retinue.runtime.context import Context
from retinue.runtime.extension import Hook, NextRequest, Pending, Tool
from retinue.runtime.frame import frame_of
from retinue.runtime.toolbox import Toolbox

_CHANGING_FILES = ("Write", "Edit")


class SmallModels(Hook):
    """Adds what steering needs to know of the tools to each request for a steered model."""

    def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Pending[Reply]:
        if ctx.model.is_steered and not request.aside:
            frame = frame_of(ctx)
            request = steered(request, frame.toolbox, delegated=frame.depth > 0)
        return proceed(ctx, request)


def steered(request: ModelRequest, toolbox: Toolbox, *, delegated: bool) -> SteeredRequest:
    risks = {name: _risk_of(tool) for name, tool in toolbox.offered.items()}
    agents = frozenset(name for name, tool in toolbox.offered.items() if tool.kind == "agent")
    return SteeredRequest(**asdict(request), delegated=delegated, risks=risks, agents=agents)


def _risk_of(tool: Tool, above: tuple[Tool, ...] = ()) -> Risk:
    """Rate a tool's risk. An agent's is that of the riskiest thing that it can call."""
    if tool.read_only:
        return "none"
    if tool.approval or tool.name in _CHANGING_FILES:
        return "high"
    if not isinstance(tool, Agent) or tool in above:
        return "unknown"
    own = {_risk_of(one, (*above, tool)) for one in tool.toolbox.offered.values()}
    if "high" in own:
        return "high"
    return "none" if tool.kind == "agent" and own <= {"none"} else "unknown"
