"""Asking the operator before a call starts."""

import inspect
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from retinue.errors import ToolError
from retinue.events import Answer, Outcome
from retinue.messages import as_text
from retinue.runtime.context import Context
from retinue.runtime.guards import claim
from retinue.runtime.hooks import Hook, NextCall
from retinue.runtime.tool import Call


class Approval(Hook):
    async def tool(self, ctx: Context, call: Call, proceed: NextCall) -> Outcome:
        # A request that was opened stays binding, even if the tool no longer asks for one.
        if ctx.has_requested("approval") or (
            call.tool.approval and await demands_approval(ctx, call)
        ):
            return await with_approval(ctx, call, proceed)
        return await proceed(ctx, call)


async def demands_approval(ctx: Context, call: Call) -> bool:
    values, approval = call.values, call.tool.approval
    if not callable(approval):
        return bool(approval)
    named = values if isinstance(values, dict) else vars(values)
    verdict = _apply(approval, named, ctx)
    return bool(await verdict if inspect.isawaitable(verdict) else verdict)


def _apply(predicate: Callable[..., Any], values: dict[str, Any], ctx: Context) -> Any:
    """Give a predicate the arguments that it names; if it names one other thing, all of them."""
    wanted = inspect.signature(predicate).parameters
    offered = {"ctx": ctx} | values
    named = {name: offered[name] for name in wanted if name in offered}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values()):
        return predicate(**values | named)
    return predicate(values) if len(wanted) == 1 and not named else predicate(**named)


async def with_approval(ctx: Context, call: Call, proceed: NextCall, why: str = "") -> Outcome:
    """Run the call only if the operator approves, and then with the arguments that they saw."""
    tool = call.tool

    def check(answer: Answer) -> None:
        if answer.arguments is not None:
            tool.validate(answer.arguments)

    call.values  # noqa: B018 - nobody is asked about a call that cannot run
    request, answer = await ctx.request("approval", call.arguments, why, check=check)
    if answer.verdict != "approve":
        reason = f" Their reason: {answer.text}" if answer.text else ""
        return Outcome(status="denied", note=f"Not run: the user denied this call.{reason}")
    if request.tool != tool.name:
        raise ToolError(f"Not run: the approval was for {request.tool}, not {tool.name}.")
    if answer.arguments in (None, request.arguments):
        return await proceed(ctx, Call(tool, request.arguments))
    edited = Call(tool, answer.arguments or {})
    if tool.once:
        claim(ctx, edited)
    outcome = await proceed(ctx, edited)
    note = f"The user changed the arguments to {as_text(edited.arguments)} and approved."
    return replace(outcome, note=f"{note} {outcome.note}".strip())
