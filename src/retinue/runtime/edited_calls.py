"""An operator's edit of a call's arguments, which passes the hooks as a new call would."""

from msgspec.json import encode

from retinue.errors import StoreError, ToolError
from retinue.events import Answer, Outcome
from retinue.messages import json_copy
from retinue.runtime.context import Context
from retinue.runtime.history.records import Asking
from retinue.runtime.masking import masked
from retinue.runtime.tool import Call, Tool


class Edited(BaseException):
    """Unwinds a call's hooks, to run them on new arguments. It passes hooks that catch errors."""

    def __init__(self, tool: Tool) -> None:
        self.tool = tool


async def through_hooks(ctx: Context, call: Call) -> Outcome:
    """Run a call's hooks, and so the call. If they refuse an edit, its request is open again."""
    tools = {call.tool.name: call.tool}  # A hook may have put another tool in its place.
    while True:
        asking = _latest_edit(ctx)
        if asking and asking.answer and asking.request.tool in tools:
            ctx.edit = asking.answer
            given = Call(tools[asking.request.tool], json_copy(asking.answer.arguments))
        else:
            ctx.edit = None
            given = Call(call.tool, json_copy(call.arguments)) if asking else call
        ctx.restart()
        ctx.begin_stage("hooks")
        try:
            if ctx.edit is None:
                return await ctx.hooks.tool(ctx, given)
            if outcome := await _try_edit(ctx, given, ctx.edit):
                return outcome
        except Edited as edited:
            tools[edited.tool.name] = edited.tool
            ctx.checkpoint(is_repeat=False)


async def _try_edit(ctx: Context, call: Call, edit: Answer) -> Outcome | None:
    """None if the edit was refused."""
    try:
        call.tool.validate(call.arguments)
        outcome = await ctx.hooks.tool(ctx, call)
    except StoreError:
        raise
    except Exception as error:
        if _is_accepted(ctx, edit):
            raise
        reason = str(error) if isinstance(error, ToolError) else f"A hook raised {error!r}."
    else:
        if _is_accepted(ctx, edit) or not isinstance(outcome, Outcome) or outcome.status == "done":
            return outcome
        reason = outcome.text
    ctx.take_back_state()
    ctx.checkpoint(is_repeat=False)
    ctx.run.reject(edit.request, masked(reason))
    return None


def _is_accepted(ctx: Context, edit: Answer) -> bool:
    """The call has started, or has gone on to another request."""
    keys = ctx.run.history.asked[ctx.path]
    return bool(ctx.record.kind) or any(key.endswith(f".{edit.token}") for key in keys)


def _latest_edit(ctx: Context) -> Asking | None:
    for asking in reversed(ctx.run.history.asked.get(ctx.path, {}).values()):
        if asking.answer and is_edit(asking.answer, asking.request.arguments):
            return asking
    return None


def is_edit(answer: Answer, shown: object) -> bool:
    """Compared as JSON, since to Python `true` equals 1."""
    if answer.arguments is None:
        return False
    return encode(answer.arguments, order="sorted") != encode(shown, order="sorted")
