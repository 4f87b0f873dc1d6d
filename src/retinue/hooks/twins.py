"""Calls that are identical to one which runs once, which waits, or which may have run."""

from contextlib import suppress
from hashlib import blake2b

import msgspec
from msgspec.structs import replace

from retinue.errors import ToolError
from retinue.events import Joined, Outcome
from retinue.runtime.context import Context
from retinue.runtime.extension import Call, Hook, NextCall, Pending, Tool
from retinue.runtime.frame import Frame, frame_of
from retinue.runtime.history.records import REPORTED, CallRecord
from retinue.runtime.slots import Slot

CLAIMS = Slot("once", str, "turn")
"""By a call's identity: the path of the turn's first such call."""
_NO_RESULT = ("cancelled", "unknown")


class Once(Hook):
    """Makes a repeat of a `once` call in a user turn wait for the first, and share its outcome."""

    def tool(self, ctx: Context, call: Call, proceed: NextCall) -> Pending[Outcome]:
        return self._once(frame_of(ctx), call, proceed) if call.tool.once else proceed(ctx, call)

    async def _once(self, frame: Frame, call: Call, proceed: NextCall) -> Outcome:
        if frame.edit:  # It is claimed only once it has been accepted.
            if _would_repeat(frame, call):
                raise ToolError(
                    f"{call.tool.name} already has a call with those arguments in this turn."
                )
            return await proceed(frame, call)
        first = claim(frame, call)
        if first is frame.record:
            return await proceed(frame, call)
        if frame.path.startswith(f"{first.path}/"):
            raise ToolError(f"Not run: you are inside this same call of {call.tool.name}.")
        note = "This exact call was already made in this turn, so it was not repeated."
        return await _share(frame, first, note)


class Joins(Hook):
    """Joins a repeated call to an identical one that waits, in another turn or in the background.

    It is outermost, so that users' hooks see the two as one call.
    """

    def tool(self, ctx: Context, call: Call, proceed: NextCall) -> Pending[Outcome]:
        frame = frame_of(ctx)
        record = frame.record
        first = record.joined
        if first is None and call.tool.name in frame.run.history.waited:
            first = _waiting_twin(frame, call)
        return self._join(frame, first) if first else proceed(ctx, call)

    async def _join(self, frame: Frame, first: CallRecord) -> Outcome:
        record = frame.record
        if _is_for_model(record) and first.outcome is None:  # So that the message is answered now.
            note = "Not run again: this exact call is already waiting. Its outcome will come as a "
            return Outcome(status="cancelled", note=f"{note}notice.")
        if record.joined is None and first.outcome is None:
            frame.run.record(Joined(first.path, path=frame.path))
        return await _share(
            frame, first, "This exact call was already waiting, and is not repeated."
        )


def _is_for_model(record: CallRecord) -> bool:
    return bool(record.call or record.task_id)


async def _share(frame: Frame, first: CallRecord, note: str) -> Outcome:
    while first.outcome is None:
        await frame.wait(first.path)
    outcome = await frame.run.outcome_of(first)
    return replace(outcome, note=f"{note} Its outcome: {outcome.note}".strip())


def _waiting_twin(frame: Frame, call: Call) -> CallRecord | None:
    history = frame.run.history
    record = frame.record
    if record.kind or call.tool.polling or frame.path in history.asked:
        return None
    identity = _identity_if_valid(call)
    for other in history.waited[call.tool.name]:
        if identity in _identities(frame, call.tool, other) and _is_out_of_sight(record, other):
            return other
    return None


def _is_out_of_sight(record: CallRecord, other: CallRecord) -> bool:
    """Whether a call was decided on without the other's outcome, and not as a sibling of it."""
    # A model may have decided just before the other ended. A flow's code is not so raced.
    if other.outcome and (not _is_for_model(record) or other.outcome.status in _NO_RESULT):
        return False
    task = _task_around(other)
    is_unreported = bool(
        task and task.owner and not task.owner.nearest_thread().has(REPORTED, task.task_id)
    )
    if other.turn is record.turn:
        return is_unreported and not _task_around(record)
    if other.outcome is None or is_unreported:
        return True
    return other.turn.began < record.turn.began < other.ended  # A sub-agent gets no notices.


def _task_around(record: CallRecord) -> CallRecord | None:
    """The outermost background call that it is part of."""
    above = _task_around(record.parent) if record.parent else None
    return above or (record if record.background else None)


def unknown_twins(frame: Frame, call: Call) -> list[CallRecord]:
    """The identical effects of which nobody knows whether they happened."""
    history = frame.run.history
    if call.tool.kind != "effect" or not (history.unknown or history.pending):
        return []
    asked = (history.calls[r.path] for r in history.pending.values() if r.kind == "unknown-outcome")
    others = [*history.unknown.get(call.tool.name, ())]
    others += [other for other in asked if other.tool == call.tool.name and other.starts]
    if not others:
        return []
    # As it was written too, since a hook may add something of its own to each call.
    written = Call(call.tool, frame.record.arguments or {})
    own = {_identity_if_valid(call), None if frame.edit else _identity_if_valid(written)}
    return [other for other in others if own & _identities(frame, call.tool, other)]


def _identities(frame: Frame, tool: Tool, record: CallRecord) -> set[str]:
    """Return the identities of a call's arguments as they were written, shown and run."""
    requests = frame.run.history.asked.get(record.path, {}).values()
    key = record, tool, len(requests) + record.starts
    if key not in frame.run.identities:
        shown = (one.request.arguments for one in requests if one.request.kind == "approval")
        spellings = [
            one for one in (record.arguments, *shown, record.started_with) if one is not None
        ]
        found = (_identity_if_valid(Call(tool, arguments)) for arguments in spellings)
        frame.run.identities[key] = set(filter(None, found))
    return frame.run.identities[key]


def _identity_if_valid(call: Call) -> str | None:
    with suppress(ToolError):
        return _identity(call)
    return None


def claim(frame: Frame, call: Call) -> CallRecord:
    """Return the turn's first call with these values, claiming them if there is none.

    The claim is stored, since a resume may run in any order.
    """
    key = _identity(call)
    calls = frame.run.history.calls
    if first := CLAIMS.get(frame, key):
        return calls[first]
    if not frame.record.turn.salt:  # Format 1 worked identities out otherwise.
        for other in (calls[CLAIMS.get(frame, old) or ""] for old in CLAIMS.keys(frame)):
            if other.tool == call.tool.name and key in _identities(frame, call.tool, other):
                return other
    CLAIMS.set(frame, frame.path, key)
    return frame.record


def _would_repeat(frame: Frame, call: Call) -> bool:
    """Whether another call of this turn has run with these values, or still may."""
    first = frame.run.history.calls.get(CLAIMS.get(frame, _identity(call)) or "")
    if first is None or first is frame.record:
        return False
    if first.started_with is None:
        return first.outcome is None
    return _identity_if_valid(Call(call.tool, first.started_with)) == _identity(call)


def _identity(call: Call) -> str:
    call.values  # noqa: B018 - It raises `ToolError` for arguments that do not fit.
    values = call.tool.shape.essence(call.arguments)
    data = msgspec.json.encode([call.tool.name, values], order="sorted")
    return blake2b(data, digest_size=12).hexdigest()
