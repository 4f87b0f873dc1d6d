"""Prompts and grammars for a small model. Calls are in the notation that SmolLM2 was trained on."""

import json
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from retinue.messages import Json, Reply, ToolCall, ToolMessage, UserMessage, json_object
from retinue.models.attachments import full_text
from retinue.models.base import ModelRequest, ToolSpec

OPEN, CLOSE = "<tool_call>", "</tool_call>"
INTENTS = ("It is asking for information", "It is asking for an action")
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Prompt(NamedTuple):
    """What the engine is given for one pass: the turns, and any grammar that its text must fit."""

    turns: list[tuple[str, str]]
    grammar: str | None
    give_up: tuple[str, ...] = ()
    """Prefixes at which to stop writing, if the text starts with one."""


def opening(tool: str) -> str:
    return f'{OPEN}[{{"name": "{tool}", "arguments": '


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def for_intent(said: str) -> Prompt:
    question = "Is this message asking for information, or asking for an action to be carried out?"
    grammar = "start: " + " | ".join(map(json.dumps, INTENTS))
    # The engine can run on past the end of this grammar, with tokens that spell nothing.
    return Prompt([("user", f'Message: "{said}"\n\n{question}')], grammar, INTENTS)


def for_call(
    request: ModelRequest,
    tools: Sequence[ToolSpec],
    insist: Collection[str],
    give_up: tuple[str, ...],
) -> Prompt:
    """Build the prompt for a pass that may only write a call of these tools.

    The model is shown every tool, so that the prefix stays cached. `insist` names the tools whose
    optional strings it must fill in.
    """
    otherwise = f"When no call is needed, or the task is done, reply {OPEN}[]{CLOSE}"
    return Prompt(transcript(request, otherwise), _call_grammar(tools, insist), give_up)


def transcript(request: ModelRequest, otherwise: str) -> list[tuple[str, str]]:
    tools = [
        {
            "type": "function",
            "function": {
                "name": t.name,
                "description": t.description,
                "parameters": _brief(t.parameters),
            },
        }
        for t in request.tools
    ]
    system = (
        f"{request.system}\n\nYou have access to the following tools:\n"
        f"<tools>{json.dumps(tools, ensure_ascii=False)}</tools>\n\n"
        "Reply with the next call to make, in exactly this form:\n"
        f'{OPEN}[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]{CLOSE}\n'
        f"{otherwise}"
    )
    turns = [("system", system.lstrip())]
    for message in request.messages:
        if isinstance(message, Reply) and message.calls:
            turns.append(("assistant", _written(message.calls)))
        elif isinstance(message, ToolMessage):
            turns.append(("user", f"{message.call.name} returned: {full_text(message)}"))
        else:
            turns.append(
                ("assistant" if isinstance(message, Reply) else "user", full_text(message))
            )
    return _alternating(turns)


def for_answer(request: ModelRequest, lacking: str) -> Prompt:
    turns = [("system", request.system)] if request.system else []
    for message in request.messages:
        if isinstance(message, ToolMessage):
            turns.append(("user", f"{message.call.name} returned: {full_text(message)}"))
        elif isinstance(message, UserMessage):
            turns.append(("user", full_text(message)))
        elif not message.calls:
            turns.append(("assistant", message.text))
    if lacking:
        turns.append(("user", f"(Nothing was done: {lacking}. Say so, and ask for it, briefly.)"))
    elif isinstance(request.messages[-1], ToolMessage) and not request.output:
        turns.append(("user", "Report the outcome in one plain sentence, with its details."))
    grammar = f"start: answer\nanswer: {_held_to(request.output)}" if request.output else None
    return Prompt(_alternating(turns), grammar)


def _alternating(turns: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """Merge consecutive turns of one role, which many chat templates refuse."""
    return [
        (role, "\n\n".join(text for _, text in group))
        for role, group in groupby(turns, key=lambda turn: turn[0])
    ]


def _brief(schema: Any) -> Any:
    return {key: value for key, value in schema.items() if key != "additionalProperties"}


def _written(calls: Sequence[ToolCall]) -> str:
    listed = [{"name": c.name, "arguments": json_object(c.arguments) or {}} for c in calls]
    return f"{OPEN}{json.dumps(listed, ensure_ascii=False)}{CLOSE}"


def _call_grammar(tools: Sequence[ToolSpec], insist: Collection[str]) -> str:
    rules = [f'start: "{OPEN}[]" | ' + " | ".join(f"c{n}" for n in range(len(tools)))]
    for number, tool in enumerate(tools):
        rules.append(f'c{number}: {json.dumps(opening(tool.name))} a{number} "}}]"')
        schema = _filled_in(tool.parameters) if tool.name in insist else tool.parameters
        rules.append(f"a{number}: {_held_to(schema)}")
    return "\n".join(rules)


def _filled_in(schema: Json) -> Json:
    """Return a schema with its optional strings required.

    Left free, a model skips an identifier that it was given. If it makes one up instead, it gets
    another try without that argument.
    """
    text = {"type": "string"}
    optional = {
        name: text | {"maxLength": 60}
        for name, spec in schema.get("properties", {}).items()
        if spec.get("anyOf") == [text, {"type": "null"}]
    }
    required = list(dict.fromkeys([*schema.get("required", ()), *optional]))
    return schema | {"properties": schema.get("properties", {}) | optional, "required": required}


def _held_to(schema: Json) -> str:
    """Return the grammar that holds text to a schema.

    `lenient` skips the keywords that a grammar cannot express; validation still checks those.
    """
    return f"%json {json.dumps(schema | {'x-guidance': _SPACING | {'lenient': True}})}"
