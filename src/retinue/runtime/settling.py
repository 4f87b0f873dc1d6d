"""How a call ends: with its outcome, as a failure, or stalled until the session is resumed."""

import asyncio
import sys
from collections.abc import Awaitable
from typing import Any, Literal

from msgspec.structs import replace

from retinue.errors import (
    ConfigError,
    Diverged,
    LimitReached,
    ModelError,
    RetinueError,
    StoreError,
    ToolError,
)
from retinue.events import CallStalled, Outcome
from retinue.messages import checked_media, well_formed
from retinue.runtime.frame import Frame
from retinue.runtime.history.records import CallRecord
from retinue.runtime.masking import log_failure, masked
from retinue.runtime.run import Stalled


async def settle(frame: Frame, work: Awaitable[Outcome]) -> Outcome:
    """Finish a call with what its work gives or raises. Raises `Stalled` or `StoreError`."""
    record = frame.record
    try:
        try:
            outcome = await work
        finally:
            if not is_cancellation(frame, sys.exception()):
                frame.checkpoint(is_repeat=False)
        _finish(frame, outcome)
    except StoreError:
        raise
    except (Exception, Diverged, SystemExit, asyncio.CancelledError) as error:
        if is_cancellation(frame, error):
            raise
        _fail(frame, error)
    assert record.outcome
    return record.outcome


def is_cancellation(frame: Frame, error: BaseException | None) -> bool:
    """Whether the call is being cancelled. A tool may let out the cancellation of its own task."""
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        return frame.is_stopped or bool(task and task.cancelling())
    return frame.is_stopped


def _finish(frame: Frame, outcome: Any) -> None:
    if not isinstance(outcome, Outcome):
        raise TypeError(f"a hook returned {type(outcome).__name__}, not an Outcome")
    frame.refuse_if_stopped()
    try:
        if outcome.media or outcome.blob:  # Only the journal names blobs.
            outcome = replace(outcome, media=checked_media(outcome.media), blob="")
        frame.run.finish(frame.record, _as_shown(frame, outcome), unknown=frame.is_unknown)
    except (ConfigError, ToolError, TypeError, ValueError, RecursionError) as error:
        raise ToolError(f"It ran to its end, but its result was not kept. {error}") from None


def _as_shown(frame: Frame, outcome: Outcome) -> Outcome:
    if frame.tool and (frame.record.call or frame.record.background):
        for hook in frame.hooks.showing:
            outcome = hook.show_outcome(frame, frame.tool, outcome)
    return outcome


def _fail(frame: Frame, error: BaseException) -> None:
    run = frame.run
    record = frame.record
    cause = error.cause if isinstance(error, Stalled) else _describe(frame, error)
    if record.kind == "agent" and record.parent:
        cause = f"{record.tool} did not finish. {cause}"
    is_limit = isinstance(error, LimitReached) or getattr(error, "status", "") == "limited"
    status: Literal["failed", "limited"] = "limited" if is_limit else "failed"
    outcome = record.cut_short(status, cause)
    if isinstance(error, Stalled) and record.brief is None:  # A flow has no text of its own.
        outcome = replace(outcome, value=error.outcome.value)
    if not _may_resume(frame, error):
        return run.finish(record, _as_shown(frame, outcome), unknown=frame.is_unknown)
    for request in _untaken_in(frame):
        run.reject(request, cause)
    run.record(CallStalled(outcome, path=record.path))
    raise Stalled(outcome, cause) from None


def _describe(frame: Frame, error: BaseException) -> str:
    if isinstance(error, RetinueError | Diverged):
        text = masked(well_formed(str(error)))
        if isinstance(error, ModelError) or frame.record.parent is None:
            log_failure(f"Session {frame.session}: {frame.path} stopped. {text}")
        return text
    text = masked(well_formed(f"{type(error).__name__}: {error}".removesuffix(": ")))
    log_failure(f"Session {frame.session}: {frame.path} raised {text}", error)
    return text


def _may_resume(frame: Frame, error: BaseException) -> bool:
    """Whether a failed call stays open. Otherwise its caller is told, and can work around it."""
    record = frame.record
    if isinstance(error, Stalled):  # Unless a flow has since gone on without that call.
        return any(call in frame.run.history.stalls for call in (record.open_calls or {}).values())
    if isinstance(error, ToolError) or not isinstance(error, Exception | Diverged):
        return False
    if frame.in_body and record.kind == "effect":
        return False
    if isinstance(error, ModelError) and error.will_pass:
        return True
    if isinstance(error, LimitReached) and error.shared:
        return True
    if isinstance(error, ConfigError) and frame.run.history.unfinished_in(record):
        return True
    if not _has_model_above(record):
        return True
    return holds_requests(frame)


def holds_requests(frame: Frame) -> bool:
    """Whether ending the call would use up a request that nobody has denied."""
    return bool(frame.run.history.pending_in(frame.record) or _untaken_in(frame))


def _has_model_above(record: CallRecord) -> bool:
    return bool(record.parent and (record.call or _has_model_above(record.parent)))


def _untaken_in(frame: Frame) -> list[str]:
    """The answers below this call, but for denials, that nothing is left running to take."""
    run = frame.run
    history = frame.run.history
    running = [task for task in run.groups if task.background and not frame.record.is_within(task)]
    found = []
    for request in sorted(run.untaken):
        asking = history.requests[request]
        if asking.answer and asking.answer.verdict == "deny":
            continue
        asker = history.calls.get(asking.request.path)
        is_below = asker and asker.outcome is None and asker.is_within(frame.record)
        if asker and is_below and not any(map(asker.is_within, running)):
            found.append(request)
    return found
