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

    def turn(self, ctx: Context, prompt: str, proceed: NextTurn) -> Pending[Outcome]:
        frame = frame_of(ctx)
        most = frame.agent.max_turns
        return _marked(frame, proceed(frame, prompt), most) if most else proceed(frame, prompt)

    def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Pending[Reply]:
        frame = frame_of(ctx)
        most = frame.agent.max_turns
        if not most or request.aside or _steps(frame) < most:
            return proceed(frame, request)
        return _answer_only(ctx, request, proceed)


async def _marked(frame: Frame, work: Pending[Outcome], most: int) -> Outcome:
    outcome = await work
    if _steps(frame) >= most and outcome.status == "done":
        note = f"{frame.agent.name} used its {most} turns, so this may be incomplete."
        return replace(outcome, status="limited", note=note)
    return outcome


async def _answer_only(ctx: Context, request: ModelRequest, proceed: NextRequest) -> Reply:
    reply = await proceed(ctx, replace(request, answer_only=True))
    return replace(reply, calls=(), opaque=None) if reply.calls else reply


def _steps(frame: Frame) -> int:
    return len(frame.progress.steps) + frame.progress.forgotten_steps
