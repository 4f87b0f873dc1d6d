"""To run a call is to make sure that its path is finished. This is also resume and recovery."""

import asyncio
import logging
from collections.abc import Awaitable
from typing import Any, Literal

from retinue.errors import LimitReached, ModelError, RetinueError, StoreError, ToolError
from retinue.events import CallMade, CallStarted, Outcome
from retinue.messages import Json, as_text, well_formed
from retinue.runtime.context import Context
from retinue.runtime.names import legal_name
from retinue.runtime.overflow import fit
from retinue.runtime.records import CallRecord
from retinue.runtime.tool import Call, Tool

log = logging.getLogger("retinue")

MAX_NESTING = 40


class Diverged(BaseException):
    """No `Exception`, lest a flow catch it and go on with effects that it may have had."""


async def enter(parent: Context, record: CallRecord, call: Call) -> Outcome:
    """Return the call's stored outcome, or else do the work and store that."""
    if record.outcome:
        return record.outcome
    return await _enter(parent.child(record), call)


def spawn(parent: Context, record: CallRecord, call: Call) -> None:
    """Run a background call, unless it is running. It inherits all that `parent` is bound by."""
    run = parent.run
    if record.outcome is None and record not in run.strands:
        run.start(record, lambda own: _enter(Context(run, own, record, parent.agent, parent), call))


async def _enter(ctx: Context, call: Call) -> Outcome:
    record = ctx.record
    record.tool = call.tool.name
    try:
        outcome = await settle(
            ctx, _attempt(ctx, call) if record.kind else ctx.hooks.tool(ctx, call)
        )
        if record.kind == "effect":
            await ctx.run.lease.commit()
        return outcome
    finally:
        if ctx.in_body and record.kind == "effect":
            ctx.run.effects_in_flight -= 1
            if ctx.run.suspending:
                ctx.run.notify()
        ctx.close()


async def place_call(
    ctx: Context,
    tool: Tool,
    arguments: Json,
    task: Literal["", "foreground", "background"] = "",
    thread: str = "",
) -> CallRecord:
    """Store a call that Python code makes, or find it stored by an earlier entry."""
    if ctx.in_body:
        raise ToolError(f"{ctx.record.tool} is a leaf, and cannot make calls. Make it a @flow.")
    if ctx.path.count("/") > MAX_NESTING:
        raise LimitReached(f"Not run: calls may nest {MAX_NESTING} deep.")
    position = ctx.branch.position("call")
    if earlier := (ctx.record.made or {}).get(position):
        if (earlier.tool, earlier.arguments) != (tool.name, arguments):
            raise Diverged(
                f"{ctx.record.tool} took another course when it ran again: call {position} was "
                f"{earlier.tool} {as_text(earlier.arguments)[:200]}, and is now {tool.name} "
                f"{as_text(arguments)[:200]}. Get times and random values through a tool, and "
                "use ctx.parallel in place of asyncio.gather."
            )
        return earlier
    await hold_if_stopping(ctx)
    path = f"{ctx.path}/{legal_name(tool.name)}@{position}"
    ctx.run.record(CallMade(tool.name, arguments, task, thread, ctx.agent.name, path=path))
    return ctx.run.history.calls[path]


async def make_call(ctx: Context, tool: Tool, arguments: Json) -> Outcome:
    return await enter(ctx, await place_call(ctx, tool, arguments), Call(tool, arguments))


async def settle(ctx: Context, work: Awaitable[Outcome]) -> Outcome:
    """Finish a call with what its work gives or raises. Only a broken store gets past."""
    record, resumable = ctx.record, False
    try:
        try:
            outcome = await work
        finally:
            if not record.outcome and not _cancelling():
                ctx.save_state()
        if not isinstance(outcome, Outcome):
            raise TypeError(f"a hook returned {type(outcome).__name__}, not an Outcome")
    except StoreError:
        raise
    except (Exception, Diverged, SystemExit, asyncio.CancelledError) as error:
        if _cancelling():
            raise
        resumable = isinstance(error, ModelError | LimitReached)
        limited = isinstance(error, LimitReached) or getattr(error, "status", "") == "limited"
        status: Any = "limited" if limited else "failed"
        outcome = record.cut_short(status, _describe(error, record))
    if record.outcome is None:
        ctx.run.finish(record, fit(ctx, outcome), resumable=resumable)
    return outcome


def _cancelling() -> bool:
    """False for a `CancelledError` that a tool let out of some task of its own."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())


def _describe(error: BaseException, record: CallRecord) -> str:
    if isinstance(error, RetinueError | Diverged):
        text = str(error)
    else:
        log.info("%s raised", record.path, exc_info=error)
        text = f"{type(error).__name__}: {error}".removesuffix(": ")
    unfinished = record.kind == "agent" and record.parent
    return well_formed(f"{record.tool} did not finish. {text}" if unfinished else text)


async def _attempt(ctx: Context, call: Call) -> Outcome:
    """Go on with a call that an earlier process started. An effect never runs again unasked."""
    record = ctx.record
    if record.kind == "effect":
        _, answer = await ctx.request(
            "unknown-outcome",
            record.started_with or {},
            "It was started, and the process stopped before its result was stored.",
            key=str(record.starts),
        )
        if answer.verdict == "answer":
            return Outcome(answer.text)
        if answer.verdict == "deny":
            note = "Outcome unknown: it was interrupted, and may have taken effect. "
            note += f"The user chose not to run it again. {answer.text}"
            return Outcome(status="unknown", note=note.strip())
    return await ctx.hooks.tool(ctx, call)


async def execute(ctx: Context, call: Call) -> Outcome:
    """The innermost tool hook: store the call as started, then run its body."""
    tool, values, run = call.tool, call.values, ctx.run
    started = CallStarted(tool.name, call.arguments, tool.kind, path=ctx.path)
    if tool.kind in ("agent", "flow"):
        if not ctx.record.kind:
            if tool.kind == "agent":
                _admit_agent(ctx)
            await hold_if_stopping(ctx)
            run.record(started)
        return await tool.run(ctx, values)
    async with run.tool_slots:
        await hold_if_stopping(ctx)
        run.record(started)
        if tool.kind == "effect":
            run.effects_in_flight += not ctx.in_body
            ctx.in_body = True
            await run.lease.commit(sync=True)
        elif run.lease.may_lapse:  # A process that froze may since have been replaced.
            await run.lease.commit()
        ctx.in_body = True
        seconds = tool.timeout or run.setup.limits.tool_timeout
        try:
            async with asyncio.timeout(seconds) as timer:
                return await tool.run(ctx, values)
        except TimeoutError:
            if not timer.expired():
                raise
    if tool.kind == "effect":
        note = f"Outcome unknown: it timed out after {seconds:g} s, and may have taken effect."
        return Outcome(status="unknown", note=note)
    return Outcome(status="failed", note=f"{tool.name} timed out after {seconds:g} s.")


async def hold_if_stopping(ctx: Context) -> None:
    """Nothing new starts during a suspend, or in a call that was closed."""
    if ctx.record.outcome:
        raise asyncio.CancelledError
    if ctx.run.suspending:
        await asyncio.Future()


def _admit_agent(ctx: Context) -> None:
    limits = ctx.run.setup.limits
    if ctx.depth >= limits.depth:
        raise LimitReached(f"Not run: sub-agents may nest {limits.depth} deep (limit: depth).")
    if ctx.record.turn.agents >= limits.agents:
        raise LimitReached(f"Not run: a turn may start {limits.agents} sub-agents (limit: agents).")
