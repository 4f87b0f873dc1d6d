"""Calling a turn hook that may name the next speaker."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from retinue.errors import ToolError
from retinue.events import Outcome
from retinue.runtime.context import Context
from retinue.runtime.extension import NextTurn
from retinue.runtime.frame import frame_of
from retinue.runtime.names import choices


async def call_turn_hook(
    wrapper: Callable[..., Any], proceed: NextTurn, ctx: Context, prompt: str
) -> Any:
    """Call a turn hook, and check any next speaker that it names. The answer stays as it is.

    It also reaches sub-agents, whose own conversations have no such speaker. There it says nothing.
    """
    frame = frame_of(ctx)
    inner: Outcome | None = None

    async def watched(ctx: Context, prompt: str) -> Outcome:
        frame = frame_of(ctx)
        nonlocal inner
        inner = await proceed(frame, prompt)
        return inner

    outcome = await wrapper(frame, prompt, watched)
    if outcome is inner or not (isinstance(outcome, Outcome) and outcome.speaker):
        return outcome
    speakers = frame.speakers
    if outcome.speaker == frame.agent.name or (
        frame.record.parent and outcome.speaker not in speakers
    ):
        return inner or await proceed(frame, prompt)
    if outcome.speaker not in speakers:
        known = choices(outcome.speaker, speakers)
        raise ToolError(f"There is no agent {outcome.speaker} to speak next. {known}")
    return replace(inner, speaker=outcome.speaker) if inner and outcome.value == "" else outcome
