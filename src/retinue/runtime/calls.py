"""Running a call, which means making sure that its path is finished.

Resume and recovery work the same way.
"""

import asyncio
import sys
from typing import Literal

from retinue.errors import LimitReached, ToolError
from retinue.events import Answer, CallMade, CallStarted, Outcome
from retinue.messages import Json, json_copy
from retinue.runtime.context import Context
from retinue.runtime.edited_calls import through_hooks
from retinue.runtime.extension import Call, Tool
from retinue.runtime.frame import Frame, frame_of
from retinue.runtime.history.records import CallRecord
from retinue.runtime.names import legal_name
from retinue.runtime.run import Stalled
from retinue.runtime.settling import is_cancellation, settle
from retinue.timeouts import Timeout

MAX_NESTING = 40


async def enter(parent: Frame, record: CallRecord, call: Call) -> Outcome:
    """Return the call's stored outcome, or else do the work and store that."""
    try:
        outcome = record.outcome or await _enter(parent.child(record), call)
    except Stalled:
        if record.call is None:
            parent.branch.stalled.append(record)
        raise
    return outcome if record.call else await parent.run.outcome_of(record)


def spawn(parent: Frame, record: CallRecord, call: Call) -> None:
    """Run a background call, unless it is running. It inherits all that `parent` is bound by."""
    run = parent.run
    if record.outcome is None and record not in run.groups:
        run.start(record, lambda own: _enter(Frame(run, own, record, parent.agent, parent), call))


async def _enter(frame: Frame, call: Call) -> Outcome:
    record = frame.record
    record.tool = call.tool.name
    frame.tool = call.tool
    try:
        work = _ask_if_it_ran if record.kind == "effect" else through_hooks
        outcome = await settle(frame, work(frame, call))
        if record.kind == "effect":
            await frame.commit()
        return outcome
    finally:
        if frame.in_body and record.kind == "effect" and not frame.supplied:
            frame.run.effects_in_flight -= 1
            if frame.run.suspending:
                frame.run.notify()
        frame.close()


async def place_call(
    frame: Frame,
    tool: Tool,
    arguments: Json,
    task: Literal["", "foreground", "background"] = "",
    thread: str = "",
) -> CallRecord:
    """Store a call that Python code makes, or find it stored by an earlier entry."""
    if frame.in_body:
        raise ToolError(f"{frame.record.tool} is a leaf, and cannot make calls. Make it a @flow.")
    if frame.path.count("/") > MAX_NESTING:
        raise LimitReached(f"Not run: calls may nest {MAX_NESTING} deep.")
    frame.refuse_if_stopped()
    position = frame.branch.position("call")
    replay = frame.branch.replay
    earlier = replay.reach(position, tool.name, arguments)
    frame.branch.give_up_stalled(frame.run)
    if earlier:
        frame.pass_again(earlier.began)
        return earlier
    frame.checkpoint(is_repeat=False)
    while replay.has_unreached(tool.name, arguments):
        await frame.wait(replay.wake_key)
    await hold_if_stopping(frame)
    path = f"{frame.path}/{legal_name(tool.name)}@{position}"
    frame.run.record(CallMade(tool.name, arguments, task, thread, frame.agent.name, path=path))
    return frame.run.history.calls[path]


async def make_call(frame: Frame, tool: Tool, arguments: Json) -> Outcome:
    return await enter(frame, await place_call(frame, tool, arguments), Call(tool, arguments))


async def _ask_if_it_ran(frame: Frame, call: Call) -> Outcome:
    """Go on with an effect that an earlier process started. It never runs again unasked."""
    record = frame.record
    _, answer = await frame.request(
        "unknown-outcome",
        record.started_with or {},
        "It was started, and the process stopped before its result was stored.",
        key=str(record.starts),
        check=lambda answer: outcome_by_word(frame, call.tool, answer),
    )
    frame.supplied = outcome_by_word(frame, call.tool, answer)
    if frame.supplied is None:
        return await through_hooks(frame, call)
    # Hooks see the outcome, but it is too late for them to refuse the call.
    try:
        outcome = await through_hooks(frame, call)
        if frame.in_body:
            return outcome
    except ToolError:
        if frame.in_body:
            raise
    frame.take_back_state()
    return frame.supplied


def outcome_by_word(frame: Frame, tool: Tool, answer: Answer) -> Outcome | None:
    """Turn the operator's answer about an unknown outcome into an outcome.

    None means to run the call again.
    """
    if answer.verdict == "answer":  # A model can read any text, but a flow needs the value.
        return Outcome(answer.text) if frame.record.call else tool.read_result(answer.text)
    if answer.verdict == "deny":
        note = "Outcome unknown: it was interrupted, and may have taken effect. "
        note += f"The approver chose not to run it again. {answer.text}"
        return Outcome(status="unknown", note=note.strip())
    return None


async def run_tool(ctx: Context, call: Call) -> Outcome:
    """The innermost tool hook: store the call as started, then run its body."""
    frame = frame_of(ctx)
    record = frame.record
    tool = call.tool
    run = frame.run
    if frame.supplied:
        frame.checkpoint(is_repeat=not frame.in_body)
        frame.in_body = True
        return frame.supplied
    if frame.is_unknown:  # A hook is trying it again.
        note = "Outcome unknown: it timed out and may have taken effect, so it was not run again."
        return Outcome(status="unknown", note=note)
    if record.kind == "effect" and not frame.in_body:  # The operator saw these, whatever hooks say.
        call = Call(tool, json_copy(record.started_with))
    values = call.values
    frame.checkpoint(is_repeat=bool(record.kind) and not frame.in_body)
    started = CallStarted(tool.name, call.arguments, tool.kind, tool.has_thread, path=frame.path)
    if tool.kind in ("agent", "flow"):
        if not record.kind:
            if tool.kind == "agent":
                _admit_agent(frame)
            await hold_if_stopping(frame)
            run.record(started)
        elif run.history.stalls and frame.branch.stalled:  # A hook is trying it again.
            frame.restart()
        return await tool.run(frame, values)
    async with run.tool_slots:
        await hold_if_stopping(frame)
        run.record(started)
        hooks = frame.begin_stage("" if frame.in_body else "body")
        try:
            return await _run_leaf(frame, tool, values)
        finally:
            try:
                if not is_cancellation(frame, sys.exception()):
                    frame.checkpoint(is_repeat=False)
            finally:
                frame.return_to(hooks)


async def _run_leaf(frame: Frame, tool: Tool, values: object) -> Outcome:
    run = frame.run
    is_effect = tool.kind == "effect"
    if is_effect and not frame.in_body:
        run.effects_in_flight += 1
    frame.in_body = True
    if is_effect:
        await frame.commit(sync=True)
    elif run.lease.may_lapse:  # A process that froze may since have been replaced.
        await run.lease.commit()
    seconds = tool.timeout or run.setup.limits.tool_timeout
    timer = Timeout(seconds)
    try:
        with timer:
            outcome = await tool.run(frame, values)
    except asyncio.CancelledError:  # Perhaps by a hook's own timer, and then the call goes on.
        frame.is_unknown = is_effect
        raise
    except Exception as error:
        frame.is_unknown = is_effect and (timer.has_expired or _is_timeout(error))
        if not (isinstance(error, TimeoutError) and timer.has_expired):
            raise
        if not is_effect:
            return Outcome(status="failed", note=f"{tool.name} timed out after {seconds:g} s.")
        note = f"Outcome unknown: it timed out after {seconds:g} s, and may have taken effect."
        return Outcome(status="unknown", note=note)
    frame.is_unknown = is_effect and outcome.status == "unknown"
    return outcome


def _is_timeout(error: BaseException, depth: int = 8) -> bool:
    """Whether an error or one of its causes is a timeout.

    It goes by class name, since each HTTP and database client has a class of its own.
    """
    if any("Timeout" in kind.__name__ for kind in type(error).__mro__):
        return True
    inner = error.exceptions if isinstance(error, BaseExceptionGroup) else error.args
    causes = [error.__cause__ or error.__context__, *inner]
    return depth > 0 and any(
        _is_timeout(cause, depth - 1) for cause in causes if isinstance(cause, BaseException)
    )


async def hold_if_stopping(frame: Frame) -> None:
    """Block during a suspend, and raise in a call that was closed, so that nothing new starts."""
    frame.refuse_if_stopped()
    if frame.run.suspending:
        await asyncio.Future()


def _admit_agent(frame: Frame) -> None:
    limits = frame.run.setup.limits
    if frame.depth >= limits.depth:
        raise LimitReached(f"Not run: sub-agents may nest {limits.depth} deep (limit: depth).")
    if frame.record.turn.agents >= limits.agents:
        raise LimitReached(f"Not run: a turn may start {limits.agents} sub-agents (limit: agents).")
