"""A stored session as a case, which can run on a model or be replayed without one."""

import msgspec
import yaml

from retinue.errors import ConfigError
from retinue.evals.cases import Calls, Case, Expect, Fake, Pattern, Step
from retinue.evals.judging import Transcript
from retinue.events import Answered, Asked, Event, ModelReplied, SlotSet
from retinue.journal import SessionInfo
from retinue.messages import json_object
from retinue.search.found import FOUND
from retinue.skills.active import ACTIVE

_STEERING = ("exit_loop", "transfer_to_agent", "read_output")


def case_from(info: SessionInfo, events: list[Event]) -> Case:
    """Build a case from a finished session.

    Its tools' results become fakes, so that running it repeats no effect.
    """
    if info.status != "done":
        raise ConfigError(
            f"Session {info.id} is {info.status}. Only one that is done makes a case."
        )
    did = Transcript(events)
    case = Case(
        name=info.title,
        agent=info.origin.get("agent") if info.origin else info.agent,
        prompt=[turn.arguments["prompt"] for turn in did.tree.turns],
        expect=Expect(uses=did.used, other_effects=False),
    )
    asked = {e.request.id: e.request for e in events if isinstance(e, Asked)}
    proposed = {request.path: request.arguments for request in asked.values()}
    for event in events:
        if isinstance(event, ModelReplied):
            calls = [Pattern(c.name, json_object(c.arguments) or {}) for c in event.reply.calls]
            case.replies.setdefault(event.path, []).append(Step(event.reply.text, calls))
        elif isinstance(event, Answered):
            request = asked[event.answer.request]
            if request.kind == "question" and event.answer.verdict == "answer":
                case.answers.append(event.answer.text)
    # A call that changed the conversation itself, such as by activating a skill, must run again.
    marking = {
        e.path for e in events if isinstance(e, SlotSet) and e.slot in (ACTIVE.name, FOUND.name)
    }
    for node in did.calls:
        is_leaf = node.kind in ("read", "effect") or node.name.startswith("mcp__")
        if not (is_leaf and node.outcome) or node.path in marking or node.name in _STEERING:
            continue
        arguments = proposed.get(node.path, node.arguments)  # As it was before any edit.
        if node.status == "done":
            case.fake.append(Fake(node.name, arguments, node.outcome.value))
        else:
            case.fake.append(Fake(node.name, arguments, error=node.outcome.text))
        if all((c.tool, c.arguments) != (node.name, arguments) for c in case.expect.calls):
            case.expect.calls.append(Calls(node.name, arguments))
    refused = {asked[e.answer.request].path for e in events if isinstance(e, Answered)}
    for node in did.tree.nodes.values():
        if node.status == "denied":
            call = Pattern(node.name, node.written)
            case.expect.other_effects = True
            if node.path in refused:
                case.deny.append(call)
            else:  # A rule stopped it, and must do so again.
                case.fake.append(Fake(call.tool, call.arguments))
                case.expect.calls.append(Calls(call.tool, call.arguments))
    for expected in case.expect.calls:
        ran = ((node.name, proposed.get(node.path, node.arguments)) for node in did.calls)
        expected.times = sum(expected.matches(*call) for call in ran)
    return case


def as_yaml(case: Case) -> str:
    return yaml.safe_dump([msgspec.to_builtins(case)], sort_keys=False, allow_unicode=True)
