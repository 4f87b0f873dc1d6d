"""Wrappers at three points: an agent's turn, a model request, a tool call."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from retinue.errors import ToolError
from retinue.events import Outcome
from retinue.messages import Reply
from retinue.models import ModelRequest
from retinue.runtime.names import choices
from retinue.runtime.tool import Call

if TYPE_CHECKING:
    from retinue.runtime.context import Context

NextTurn = Callable[["Context", str], Awaitable[Outcome]]
NextRequest = Callable[["Context", ModelRequest], Awaitable[Reply]]
NextCall = Callable[["Context", Call], Awaitable[Outcome]]


class Hook:
    """Override the points that you need. A hook reaches every sub-agent below where it is set.

    When a session resumes, the hooks of each unfinished call are entered again from the top.
    """

    unattended: bool = False
    """Nobody is there to answer below it, so each question is declined at once."""
    may_hand_over: bool = True
    """Its `turn` may name the next speaker. Checking for that costs a little in every turn."""
    follows_thread: bool = False
    """It acts on what a conversation has gained, so it stays whoever is handed that."""

    async def turn(self, ctx: Context, prompt: str, proceed: NextTurn) -> Outcome:
        return await proceed(ctx, prompt)

    async def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Reply:
        return await proceed(ctx, request)

    async def tool(self, ctx: Context, call: Call, proceed: NextCall) -> Outcome:
        return await proceed(ctx, call)


class Chain:
    """Hooks, composed once. The guards stay innermost, so they judge what will really run."""

    __slots__ = ("_ends", "_guards", "_hooks", "memo", "model", "tool", "turn")

    def __init__(
        self,
        hooks: Sequence[Hook],
        guards: Sequence[Hook],
        ends: tuple[NextTurn, NextRequest, NextCall],
    ) -> None:
        self._hooks, self._guards, self._ends = hooks, guards, ends
        self.memo: dict[type, Any] = {}
        """For a guard to keep what it works out from these hooks."""
        layers = [*hooks, *guards]
        self.turn: NextTurn = _compose(layers, "turn", ends[0])
        self.model: NextRequest = _compose(layers, "model", ends[1])
        self.tool: NextCall = _compose(layers, "tool", ends[2])

    def of[H: Hook](self, kind: type[H]) -> list[H]:
        """The hooks of a class, outermost first."""
        return [hook for hook in self._hooks if isinstance(hook, kind)]

    def plus(self, hooks: Sequence[Hook]) -> Chain:
        known = set(map(id, self._hooks))  # By identity: a dataclass may not hash, or be equal.
        added = list({id(hook): hook for hook in hooks if id(hook) not in known}.values())
        return Chain([*self._hooks, *added], self._guards, self._ends) if added else self


def _compose(hooks: Sequence[Hook], point: str, proceed: Any) -> Any:
    for hook in reversed(hooks):
        if getattr(type(hook), point) is not getattr(Hook, point):
            layer = _turn_layer if point == "turn" and hook.may_hand_over else _layer
            proceed = partial(layer, getattr(hook, point), proceed)
    return proceed


def _layer(wrapper: Callable[..., Any], proceed: Any, ctx: Context, subject: Any) -> Any:
    return wrapper(ctx, subject, proceed)


async def _turn_layer(
    wrapper: Callable[..., Any], proceed: NextTurn, ctx: Context, prompt: str
) -> Any:
    """A hook that names the next speaker leaves the answer as it is.

    It also reaches sub-agents, whose own conversations have no such speaker. There it says nothing.
    """
    inner: Outcome | None = None

    async def watched(ctx: Context, prompt: str) -> Outcome:
        nonlocal inner
        inner = await proceed(ctx, prompt)
        return inner

    outcome = await wrapper(ctx, prompt, watched)
    if outcome is inner or not (isinstance(outcome, Outcome) and outcome.speaker):
        return outcome
    speakers = ctx.scope["speakers"] if ctx.scope.get("floor") == ctx.path else ()
    if outcome.speaker == ctx.agent.name or (ctx.record.parent and outcome.speaker not in speakers):
        return inner or await proceed(ctx, prompt)
    if outcome.speaker not in speakers:
        known = choices(outcome.speaker, speakers)
        raise ToolError(f"There is no agent {outcome.speaker} to speak next. {known}")
    return replace(inner, speaker=outcome.speaker) if inner and outcome.value == "" else outcome
