"""A guard against a model that repeats a call without end."""

from msgspec.structs import replace

from retinue.errors import LimitReached
from retinue.events import Outcome
from retinue.messages import Reply
from retinue.models import ModelRequest
from retinue.runtime.context import Context
from retinue.runtime.extension import Call, Hook, NextCall, NextRequest, Pending
from retinue.runtime.frame import Frame, frame_of
from retinue.runtime.history.records import CallRecord

SAME_RESULTS = 3
REFUSALS = 3


class Repeats(Hook):
    """Refuses a call that gave the same result three times running, and asks for the answer."""

    def tool(self, ctx: Context, call: Call, proceed: NextCall) -> Pending[Outcome]:
        frame = frame_of(ctx)
        record = frame.record
        is_new = record.call and not (record.kind or record.background)
        if call.tool.polling or not is_new or not _is_stuck(frame):
            return proceed(frame, call)
        return _refuse()

    def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Pending[Reply]:
        frame = frame_of(ctx)
        steps = frame.progress.steps
        if steps and not request.aside and _all_refused(steps[-1]):
            if len(steps) >= REFUSALS and all(map(_all_refused, steps[-REFUSALS:])):
                raise LimitReached(f"{frame.agent.name} kept repeating a call and gave no answer.")
            request = replace(request, answer_only=True)
        return proceed(frame, request)


async def _refuse() -> Outcome:
    return Outcome(
        status="refused",
        note=f"Not run: this same call has given the same result {SAME_RESULTS} times running. "
        "Give your answer now, from what you have.",
    )


def _all_refused(step: list[CallRecord]) -> bool:
    return all(call.outcome and call.outcome.status == "refused" for call in step)


def _is_stuck(frame: Frame) -> bool:
    record = frame.record
    steps = frame.progress.steps
    results: list[Outcome] = []
    for back in range(len(steps) - 2, -1, -1):
        same = [
            earlier.outcome
            for earlier in steps[back]
            if earlier.arguments == record.arguments and earlier.tool == record.tool
            if earlier.outcome
        ]
        results += reversed(same)
        if not same or len(results) >= SAME_RESULTS:
            break
    if not results or results[0].status == "refused":
        return bool(results)
    return results[:SAME_RESULTS].count(results[0]) == SAME_RESULTS
