"""An agent's `max_turns`."""

from msgspec.structs import replace

from retinue.events import Outcome
from retinue.messages import Reply
from retinue.models import ModelRequest
from retinue.runtime.context import Context
from retinue.runtime.extension import Hook, NextRequest, NextTurn, Pending
from retinue.runtime.frame import Frame, frame_of


class MaxTurns(Hook):
    """Asks an agent that has used its `max_turns` for its answer, and marks that as cut off."""

    may_hand_over = False

    async def turn(self, ctx: Context, prompt: str, proceed: NextTurn) -> Outcome:
        frame = frame_of(ctx)
        outcome = await proceed(frame, prompt)
        most = frame.agent.max_turns
        if most and _steps(frame) >= most and outcome.status == "done":
            return replace(outcome, status="limited", note=_used_up(frame))
        return outcome

    def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Pending[Reply]:
        frame = frame_of(ctx)
        most = frame.agent.max_turns
        if not most or request.aside or _steps(frame) < most:
            return proceed(frame, request)
        return _answer_only(ctx, request, proceed)


async def _answer_only(ctx: Context, request: ModelRequest, proceed: NextRequest) -> Reply:
    reply = await proceed(ctx, replace(request, answer_only=True))
    return replace(reply, calls=(), opaque=None) if reply.calls else reply


def _steps(frame: Frame) -> int:
    return len(frame.progress.steps) + frame.progress.forgotten_steps


def _used_up(frame: Frame) -> str:
    return f"{frame.agent.name} used its {frame.agent.max_turns} turns, so this may be incomplete."
