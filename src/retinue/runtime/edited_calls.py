"""An operator's edit of a call's arguments, which passes the hooks as a new call would."""

from msgspec.json import encode

from retinue.errors import StoreError, ToolError
from retinue.events import Answer, Outcome
from retinue.messages import json_copy
from retinue.runtime.extension import Call, Tool
from retinue.runtime.frame import Frame
from retinue.runtime.history.records import RequestRecord
from retinue.runtime.masking import masked


class Edited(BaseException):
    """Unwinds a call's hooks, to run them on new arguments. It passes hooks that catch errors."""

    def __init__(self, tool: Tool) -> None:
        self.tool = tool


async def through_hooks(frame: Frame, call: Call) -> Outcome:
    """Run a call's hooks, and so the call. If they refuse an edit, its request is open again."""
    tools = {call.tool.name: call.tool}  # A hook may have put another tool in its place.
    while True:
        asking = _latest_edit(frame)
        if asking and asking.answer and asking.request.tool in tools:
            frame.edit = asking.answer
            given = Call(tools[asking.request.tool], json_copy(asking.answer.arguments))
        else:
            frame.edit = None
            given = Call(call.tool, json_copy(call.arguments)) if asking else call
        frame.restart()
        frame.begin_stage("hooks")
        try:
            if frame.edit is None:
                return await frame.hooks.tool(frame, given)
            if outcome := await _try_edit(frame, given, frame.edit):
                return outcome
        except Edited as edited:
            tools[edited.tool.name] = edited.tool
            frame.checkpoint(is_repeat=False)


async def _try_edit(frame: Frame, call: Call, edit: Answer) -> Outcome | None:
    """Run a call with edited arguments. If they are refused, reopen the request and return None."""
    try:
        call.tool.validate(call.arguments)
        outcome = await frame.hooks.tool(frame, call)
    except StoreError:
        raise
    except Exception as error:
        if _is_accepted(frame, edit):
            raise
        reason = str(error) if isinstance(error, ToolError) else f"A hook raised {error!r}."
    else:
        if (
            _is_accepted(frame, edit)
            or not isinstance(outcome, Outcome)
            or outcome.status == "done"
        ):
            return outcome
        reason = outcome.text
    frame.take_back_state()
    frame.checkpoint(is_repeat=False)
    frame.run.reject(edit.request, masked(reason))
    return None


def _is_accepted(frame: Frame, edit: Answer) -> bool:
    """Whether an edit was accepted: the call has started, or has gone on to another request."""
    keys = frame.run.history.asked[frame.path]
    return bool(frame.record.kind) or any(key.endswith(f".{edit.token}") for key in keys)


def _latest_edit(frame: Frame) -> RequestRecord | None:
    for asking in reversed(frame.run.history.asked.get(frame.path, {}).values()):
        if asking.answer and is_edit(asking.answer, asking.request.arguments):
            return asking
    return None


def is_edit(answer: Answer, shown: object) -> bool:
    """Whether an answer changes the arguments that were shown.

    They are compared as JSON, since to Python `true` equals 1.
    """
    if answer.arguments is None:
        return False
    return encode(answer.arguments, order="sorted") != encode(shown, order="sorted")
