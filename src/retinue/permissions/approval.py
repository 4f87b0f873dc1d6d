"""Asking the operator before a call starts."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from retinue.errors import ToolError
from retinue.events import Answer, Outcome
from retinue.messages import Reply, as_text, well_formed
from retinue.models import ModelRequest
from retinue.permissions.governed import Governed
from retinue.permissions.policy import ALLOW, Policy, Verdict, strictest
from retinue.permissions.rules import Access, path_specifier
from retinue.runtime.context import Context
from retinue.runtime.guards import claim, would_repeat
from retinue.runtime.hooks import Hook, NextCall, NextRequest
from retinue.runtime.tool import Call

_FREE = (Access("tool", free=True),)


class Approval(Hook):
    """The one place where rules, modes and `approval=` are enforced."""

    async def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Reply:
        if hiding := [rule for rule in Policy.at(ctx).deny if rule.specifier is None]:
            tools = (t for t in request.tools if not any(rule.names(t.name) for rule in hiding))
            request = replace(request, tools=tuple(tools))
        return await proceed(ctx, request)

    async def tool(self, ctx: Context, call: Call, proceed: NextCall) -> Outcome:
        tool, policy = call.tool, Policy.at(ctx)
        governed = tool if isinstance(tool, Governed) else None
        # A request that was opened stays binding, even if nothing would ask for one now.
        asked = ctx.has_requested("approval")
        if not (governed or asked or tool.approval or call.advice or policy.restricts):
            return await proceed(ctx, call)
        accesses = governed.accesses(ctx, call.values) if governed else _FREE
        verdicts = [_judge(ctx, call, access) for access in accesses]
        verdict = strictest(verdicts)
        if tool.relayed and verdict.action == "ask":
            verdict = ALLOW
        insisted = verdict.action != "deny" and await demands_approval(ctx, call)
        if verdict.action == "allow" and not (asked or insisted):
            return await proceed(ctx, call)
        if verdict.action == "deny" or ("dontAsk" in policy.modes and not asked):
            why = verdict.why if verdict.action == "deny" else f"It needs approval. {verdict.why}"
            return Outcome(status="denied", note=f"Not run. {why}".strip())
        preview = governed.preview(ctx, call.values) if governed and not asked else ""
        unsettled = [a for a, v in zip(accesses, verdicts, strict=True) if v.action == "ask"]
        rules = [_grant_for(tool.name, access) for access in unsettled]
        lifts = (
            not insisted
            and all(rules)
            and not any(policy.restriction(call, tool.name, a) for a in unsettled)
        )
        message = "\n".join(filter(None, [verdict.why, preview]))
        grant = tuple(dict.fromkeys(rules)) if lifts else ()
        return await _with_approval(ctx, call, proceed, message, _paths(accesses), grant)


def _judge(ctx: Context, call: Call, access: Access) -> Verdict:
    tool = call.tool
    confined = tool.confined_to if isinstance(tool, Governed) else ()
    if confined and not any(rule.matches(call, tool.name, access) for rule in confined):
        return Verdict("deny", f"You may use only {', '.join(rule.text for rule in confined)}.")
    return Policy.at(ctx).judge(ctx, call, tool.name, access)


def _paths(accesses: Sequence[Access]) -> str:
    return "\n".join(access.target for access in accesses if access.kind in ("read", "edit"))


def _grant_for(tool: str, access: Access) -> str:
    """The narrowest useful rule that would allow this access from now on, if any would."""
    if access.insist or access.needs == "operator":
        return ""
    if access.kind == "command":
        from retinue.permissions.shell import suggested_rule

        return suggested_rule(access)
    if access.is_ordinary_edit:
        return "Edit(./**)"
    if access.kind in ("read", "edit"):
        return f"{access.kind.title()}({path_specifier(access.target)})"
    return f"WebFetch(domain:{access.target})" if access.kind == "fetch" else tool


async def demands_approval(ctx: Context, call: Call) -> bool:
    values, approval = call.values, call.tool.approval
    if not callable(approval):
        return bool(approval)
    named = values if isinstance(values, dict) else vars(values)
    verdict = _apply(approval, named, ctx)
    return bool(await verdict if inspect.isawaitable(verdict) else verdict)


def _apply(predicate: Callable[..., Any], values: dict[str, Any], ctx: Context) -> Any:
    """Give a predicate the arguments that it names; as `args` or `arguments`, all of them."""
    wanted = inspect.signature(predicate).parameters
    offered = {"ctx": ctx, "args": values, "arguments": values} | values
    named = {name: offered[name] for name in wanted if name in offered}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values()):
        return predicate(**values | named)
    return predicate(**named)


async def _with_approval(
    ctx: Context, call: Call, proceed: NextCall, message: str, target: str, grant: tuple[str, ...]
) -> Outcome:
    """Run the call only if the operator approves, and then with the arguments that they saw."""
    tool = call.tool

    def accesses(call: Call) -> Sequence[Access]:
        values = call.values
        return tool.accesses(ctx, values) if isinstance(tool, Governed) else _FREE

    def check(answer: Answer) -> None:
        if answer.arguments is not None:
            edited = Call(tool, answer.arguments)
            verdict = strictest(_judge(ctx, edited, access) for access in accesses(edited))
            if verdict.action == "deny":
                raise ToolError(verdict.why)
            if tool.once and would_repeat(ctx, edited):
                raise ToolError(
                    f"{tool.name} already has a call with those arguments in this turn."
                )

    request, answer = await ctx.request(
        "approval", call.arguments, message, target=target, grant=grant, check=check
    )
    if answer.verdict != "approve":
        reason = f" Their reason: {answer.text}" if answer.text else ""
        return Outcome(status="denied", note=f"Not run: the user denied this call.{reason}")
    if request.tool != tool.name:
        raise ToolError(f"Not run: the approval was for {request.tool}, not {tool.name}.")
    if answer.arguments in (None, request.arguments):
        shown = Call(tool, request.arguments)
        if well_formed(_paths(accesses(shown))) != request.target:
            raise ToolError(f"Not run: the path no longer leads to {request.target}, as approved.")
        return await proceed(ctx, shown)
    edited = Call(tool, answer.arguments or {})
    if tool.once:
        claim(ctx, edited)
    outcome = await proceed(ctx, edited)
    note = f"The user changed the arguments to {as_text(edited.arguments)} and approved."
    return replace(outcome, note=f"{note} {outcome.note}".strip())
