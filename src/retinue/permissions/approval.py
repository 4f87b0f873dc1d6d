"""Asking the operator before a call starts."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from retinue.errors import ToolError
from retinue.events import Granted, Outcome, OutcomeSettled, Request
from retinue.hooks.twins import claim, unknown_twins
from retinue.messages import Reply, as_text, well_formed
from retinue.models import ModelRequest
from retinue.permissions.delegates import Delegating
from retinue.permissions.governed import DeclaresAccess
from retinue.permissions.policy import ALLOW, Policy, Verdict, strictest
from retinue.permissions.rules import Access, path_specifier
from retinue.runtime.calls import outcome_by_word
from retinue.runtime.context import Context
from retinue.runtime.edited_calls import Edited, is_edit
from retinue.runtime.extension import Call, Hook, NextCall, NextRequest, Pending
from retinue.runtime.frame import Frame, frame_of
from retinue.runtime.signatures import signature_of

_FREE = (Access("tool", free=True),)
AGAIN = "again"
"""The key of the question that comes before a repeat."""


class Approval(Hook):
    """The one place where rules, modes and `approval=` are enforced."""

    def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Pending[Reply]:
        frame = frame_of(ctx)
        if hiding := [rule for rule in Policy.at(frame).deny if rule.specifier is None]:
            tools = (t for t in request.tools if not any(rule.names(t.name) for rule in hiding))
            request = replace(request, tools=tuple(tools))
        return proceed(frame, request)

    def tool(self, ctx: Context, call: Call, proceed: NextCall) -> Pending[Outcome]:
        frame = frame_of(ctx)
        tool = call.tool
        # A request that was opened stays binding, even if nothing would ask for one now.
        asked = frame.has_requested("approval")
        is_doubtful = frame.has_requested("unknown-outcome", AGAIN) or (
            not frame.record.kind and bool(unknown_twins(frame, call))
        )
        may_ask = not frame.supplied and (
            isinstance(tool, DeclaresAccess)
            or tool.approval
            or call.advice
            or Policy.at(frame).restricts
        )
        if not (may_ask or asked or is_doubtful or frame.edit):
            return proceed(frame, call)
        return self._guard(frame, call, proceed, asked, is_doubtful)

    async def _guard(
        self, frame: Frame, call: Call, proceed: NextCall, asked: bool, is_doubtful: bool
    ) -> Outcome:
        accesses = _accesses(frame, call)
        verdicts = [_judge(frame, call, access) for access in accesses]
        verdict = strictest(verdicts)
        if verdict.action == "deny":
            return Outcome(status="denied", note=f"Not run. {verdict.why}".strip())
        if verdict.action == "ask" and _was_asked_above(frame, call):
            verdict = ALLOW
        insisted = await demands_approval(frame, call)
        if is_doubtful:
            proceed = partial(_unless_it_ran, proceed)
        needs_word = asked or insisted or verdict.action == "ask"
        if not (needs_word or frame.edit):
            return await proceed(frame, call)
        unsettled = [a for a, v in zip(accesses, verdicts, strict=True) if v.action == "ask"]
        grant = () if insisted else _grant(frame, call, unsettled)
        if frame.edit and not asked and not is_edit(frame.edit, call.arguments):
            return await _as_edited(frame, call, proceed, grant if needs_word else None)
        if "dontAsk" in Policy.at(frame).modes and not asked:
            note = f"Not run. It needs approval. {verdict.why}"
            return Outcome(status="denied", note=note.strip())
        if is_doubtful and not asked:  # That question shows the same call, and one is enough.
            return await proceed(frame, call)
        governed = call.tool if isinstance(call.tool, DeclaresAccess) else None
        preview = governed.preview(frame, call.values) if governed and not asked else ""
        why = "A hook has changed the edited arguments." if frame.edit else verdict.why
        message = "\n".join(filter(None, [why, preview]))
        return await _with_approval(frame, call, proceed, message, _paths(accesses), grant)


def _accesses(frame: Frame, call: Call) -> Sequence[Access]:
    return (
        call.tool.accesses(frame, call.values) if isinstance(call.tool, DeclaresAccess) else _FREE
    )


def _was_asked_above(frame: Frame, call: Call) -> bool:
    """Whether it only carries out its caller's call, on which the operator has had their say."""
    if not call.tool.relayed:
        return False
    if not isinstance(call.tool, Delegating):
        return True
    # A rule can name a task's agent or skill without matching the call of Task.
    above = frame.run.history.asked.get(frame.path.rpartition("/")[0], {})
    return any(asking.request.kind == "approval" for asking in above.values())


def _grant(frame: Frame, call: Call, unsettled: Sequence[Access]) -> tuple[str, ...]:
    """The rules that would spare such a call its approval. Empty if none can."""
    name = call.tool.name
    policy = Policy.at(frame)
    rules = [_grant_for(name, access) for access in unsettled]
    if all(rules) and not any(policy.restriction(call, name, access) for access in unsettled):
        return tuple(dict.fromkeys(rules))
    return ()


def _judge(frame: Frame, call: Call, access: Access) -> Verdict:
    tool = call.tool
    confined = tool.confined_to if isinstance(tool, DeclaresAccess) else ()
    if confined and not any(rule.matches(call, tool.name, access) for rule in confined):
        return Verdict("deny", f"You may use only {', '.join(rule.text for rule in confined)}.")
    return Policy.at(frame).judge(frame, call, tool.name, access)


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


async def demands_approval(frame: Frame, call: Call) -> bool:
    values = call.values
    approval = call.tool.approval
    if not callable(approval):
        return bool(approval)
    named = values if isinstance(values, dict) else vars(values)
    verdict = _apply(approval, named, frame)
    return bool(await verdict if inspect.isawaitable(verdict) else verdict)


def _apply(predicate: Callable[..., Any], values: dict[str, Any], frame: Frame) -> Any:
    """Call a predicate with the arguments that it names; `args` or `arguments` gets them all."""
    wanted = signature_of(predicate).parameters
    offered = {"ctx": frame, "args": values, "arguments": values} | values
    named = {name: offered[name] for name in wanted if name in offered}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values()):
        return predicate(**values | named)
    return predicate(**named)


async def _with_approval(
    frame: Frame, call: Call, proceed: NextCall, message: str, target: str, grant: tuple[str, ...]
) -> Outcome:
    """Run the call only if the operator approves, and then with the arguments that they saw."""
    tool = call.tool
    request, answer = await frame.request(
        "approval", call.arguments, message, target=target, grant=grant
    )
    if answer.verdict != "approve":
        reason = f" Their reason: {answer.text}" if answer.text else ""
        return Outcome(status="denied", note=f"Not run: the approver denied this call.{reason}")
    if request.tool != tool.name:
        raise ToolError(f"Not run: the approval was for {request.tool}, not {tool.name}.")
    if is_edit(answer, request.arguments):
        raise Edited(tool)
    shown = Call(tool, request.arguments)
    _check_target(frame, shown, request)
    return await (_as_edited(frame, shown, proceed, None) if frame.edit else proceed(frame, shown))


async def _as_edited(
    frame: Frame, call: Call, proceed: NextCall, grant: tuple[str, ...] | None
) -> Outcome:
    """Run an edited call. `grant` is None if it would need no approval anyway."""
    assert frame.edit
    if frame.edit.always and grant is not None and not frame.record.kind:
        if not grant:
            raise ToolError("The edited call is of a kind that always asks. Approve it once.")
        frame.run.record(Granted(grant, lasting=True, path=frame.path))
    frame.run.untaken.discard(frame.edit.request)
    if call.tool.once:
        claim(frame, call)
    outcome = await proceed(frame, call)
    note = f"The approver changed the arguments to {as_text(call.arguments)} and approved."
    return replace(outcome, note=f"{note} {outcome.note}".strip())


async def _unless_it_ran(proceed: NextCall, frame: Frame, call: Call) -> Outcome:
    """Ask before repeating an effect whose outcome is unknown."""
    doubt = "An identical call was cut off, and may have taken effect."
    if "dontAsk" in Policy.at(frame).modes and not frame.has_requested("unknown-outcome", AGAIN):
        return Outcome(status="denied", note=f"Not run. {doubt}")
    request, answer = await frame.request(
        "unknown-outcome",
        call.arguments,
        doubt,
        key=AGAIN,
        target=_paths(_accesses(frame, call)),
        check=lambda answer: outcome_by_word(frame, call.tool, answer),
    )
    shown = Call(call.tool, request.arguments)
    settled = tuple(twin.path for twin in unknown_twins(frame, shown) if twin.outcome)
    if settled and answer.verdict != "deny":
        frame.run.record(OutcomeSettled(call.tool.name, settled, path=frame.path))
    if outcome := outcome_by_word(frame, call.tool, answer):
        return outcome
    _check_target(frame, shown, request)
    return await proceed(frame, shown)


def _check_target(frame: Frame, call: Call, request: Request) -> None:
    if well_formed(_paths(_accesses(frame, call))) != request.target:
        raise ToolError(f"Not run: the path no longer leads to {request.target}, as approved.")
