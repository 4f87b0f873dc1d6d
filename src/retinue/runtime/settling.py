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
from retinue.runtime.context import Context
from retinue.runtime.history.records import CallRecord
from retinue.runtime.masking import log_failure, masked
from retinue.runtime.overflow import fit
from retinue.runtime.run import Stalled


async def settle(ctx: Context, work: Awaitable[Outcome]) -> Outcome:
    """Finish a call with what its work gives or raises. Raises `Stalled` or `StoreError`."""
    record = ctx.record
    try:
        try:
            outcome = await work
        finally:
            if not is_cancellation(ctx, sys.exception()):
                ctx.checkpoint(is_repeat=False)
        _finish(ctx, outcome)
    except StoreError:
        raise
    except (Exception, Diverged, SystemExit, asyncio.CancelledError) as error:
        if is_cancellation(ctx, error):
            raise
        _fail(ctx, error)
    assert record.outcome
    return record.outcome


def is_cancellation(ctx: Context, error: BaseException | None) -> bool:
    """Whether the call is being cancelled. A tool may let out the cancellation of its own task."""
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        return ctx.is_stopped or bool(task and task.cancelling())
    return ctx.is_stopped


def _finish(ctx: Context, outcome: Any) -> None:
    if not isinstance(outcome, Outcome):
        raise TypeError(f"a hook returned {type(outcome).__name__}, not an Outcome")
    ctx.refuse_if_stopped()
    try:
        if outcome.media or outcome.blob:  # Only the journal names blobs.
            outcome = replace(outcome, media=checked_media(outcome.media), blob="")
        ctx.run.finish(ctx.record, fit(ctx, outcome), unknown=ctx.is_unknown)
    except (ConfigError, ToolError, TypeError, ValueError, RecursionError) as error:
        raise ToolError(f"It ran to its end, but its result was not kept. {error}") from None


def _fail(ctx: Context, error: BaseException) -> None:
    run, record = ctx.run, ctx.record
    cause = error.cause if isinstance(error, Stalled) else _describe(ctx, error)
    if record.kind == "agent" and record.parent:
        cause = f"{record.tool} did not finish. {cause}"
    is_limit = isinstance(error, LimitReached) or getattr(error, "status", "") == "limited"
    status: Literal["failed", "limited"] = "limited" if is_limit else "failed"
    outcome = record.cut_short(status, cause)
    if isinstance(error, Stalled) and record.brief is None:  # A flow has no text of its own.
        outcome = replace(outcome, value=error.outcome.value)
    if not _may_resume(ctx, error):
        return run.finish(record, fit(ctx, outcome), unknown=ctx.is_unknown)
    for request in _untaken_in(ctx):
        run.reject(request, cause)
    run.record(CallStalled(outcome, path=record.path))
    raise Stalled(outcome, cause) from None


def _describe(ctx: Context, error: BaseException) -> str:
    if isinstance(error, RetinueError | Diverged):
        text = masked(well_formed(str(error)))
        if isinstance(error, ModelError) or ctx.record.parent is None:
            log_failure(f"Session {ctx.session}: {ctx.path} stopped. {text}")
        return text
    text = masked(well_formed(f"{type(error).__name__}: {error}".removesuffix(": ")))
    log_failure(f"Session {ctx.session}: {ctx.path} raised {text}", error)
    return text


def _may_resume(ctx: Context, error: BaseException) -> bool:
    """Whether a failed call stays open. Otherwise its caller is told, and can work around it."""
    record = ctx.record
    if isinstance(error, Stalled):  # Unless a flow has since gone on without that call.
        return any(call in ctx.run.history.stalls for call in (record.open_calls or {}).values())
    if isinstance(error, ToolError) or not isinstance(error, Exception | Diverged):
        return False
    if ctx.in_body and record.kind == "effect":
        return False
    if isinstance(error, ModelError) and error.will_pass:
        return True
    if isinstance(error, LimitReached) and error.shared:
        return True
    if isinstance(error, ConfigError) and ctx.run.history.unfinished_in(record):
        return True
    if not _has_model_above(record):
        return True
    return holds_requests(ctx)


def holds_requests(ctx: Context) -> bool:
    """Whether to end the call would use up a request that nobody has denied."""
    return bool(ctx.run.history.pending_in(ctx.record) or _untaken_in(ctx))


def _has_model_above(record: CallRecord) -> bool:
    return bool(record.parent and (record.call or _has_model_above(record.parent)))


def _untaken_in(ctx: Context) -> list[str]:
    """The answers below this call, but for denials, that nothing is left running to take."""
    run, history = ctx.run, ctx.run.history
    running = [task for task in run.strands if task.background and not ctx.record.is_within(task)]
    found = []
    for request in sorted(run.untaken):
        asking = history.askings[request]
        if asking.answer and asking.answer.verdict == "deny":
            continue
        asker = history.calls.get(asking.request.path)
        is_below = asker and asker.outcome is None and asker.is_within(ctx.record)
        if asker and is_below and not any(map(asker.is_within, running)):
            found.append(request)
    return found
