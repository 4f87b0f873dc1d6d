"""Tool calling for a small model, through plain chat turns and a grammar.

A reply has a pass that may only write a call and, if it writes none, a pass that may only write an
answer. Calls are in the notation that SmolLM2 was trained on. Such a model tends to redo a step,
and to make its values up. Such a call is vetoed, and it chooses without that tool.
"""

import json
import re
from collections.abc import Callable, Sequence
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from retinue.messages import Json, Reply, ToolCall, ToolMessage, UserMessage, json_object
from retinue.models.base import ModelRequest, ToolSpec, new_call_id

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_IDENTIFIER = re.compile(r"[A-Za-z]{0,20}(?:\d ?){5}[\d ]*\w*")


class Prompt(NamedTuple):
    turns: list[tuple[str, str]]
    grammar: str | None
    give_up: tuple[str, ...] = ()
    """Stop writing if the text starts with one of these."""


Generate = Callable[[Prompt, bool], tuple[str, bool]]
"""Takes a prompt and whether to show what is written; gives the text and whether it was cut."""


def converse(request: ModelRequest, generate: Generate) -> tuple[str, tuple[ToolCall, ...], bool]:
    """The reply's text, its calls, and whether it was cut off."""
    failed = [result.call.name for result in _results(request) if result.failed]
    tools = [t for t in request.tools if not request.answer_only and failed.count(t.name) < 2]
    turns, repeats = _for_calls(request), _repeats(request)
    asked = next(m.text for m in reversed(request.messages) if isinstance(m, UserMessage))
    insist = bool(_IDENTIFIER.search(asked))
    while tools:
        written, _ = generate(Prompt(turns, _call_grammar(tools, insist), repeats), False)
        chosen = next((tool for tool in tools if written.startswith(_opening(tool.name))), None)
        if chosen is None:
            break
        if not written.startswith(repeats) and (call := _grounded(written, chosen, request)):
            return "", (call,), False
        tools.remove(chosen)
    text, cut = generate(_for_answer(request), True)
    return text.strip(), (), cut


def _opening(tool: str) -> str:
    return f'{OPEN}[{{"name": "{tool}", "arguments": '


def _results(request: ModelRequest) -> list[ToolMessage]:
    """Those since the user last spoke."""
    since = takewhile(lambda m: not isinstance(m, UserMessage), reversed(request.messages))
    return [message for message in since if isinstance(message, ToolMessage)]


def _repeats(request: ModelRequest) -> tuple[str, ...]:
    """How a call starts if it redoes one made since the user spoke: the same tool on the same first
    argument or, where that call failed, on all the same arguments."""
    starts = []
    for result in _results(request):
        given = list((json_object(result.call.arguments) or {}).items())
        same = _json(dict(given if result.failed else given[:1]))[:-1]
        starts += [_opening(result.call.name) + same + end for end in ",}"]
    return tuple(starts)


def _grounded(written: str, tool: ToolSpec, request: ModelRequest) -> ToolCall | None:
    """The call without the optional arguments that it made up; None if it made up a needed one."""
    try:
        (call,) = json.loads(written.removeprefix(OPEN))
    except ValueError:  # It ran on to the limit on tokens.
        return None
    said = [request.system, _json(tool.parameters)]
    said += [message.text for message in request.messages if not isinstance(message, Reply)]
    known, arguments = "\0".join(said), {}
    for name, value in call["arguments"].items():
        if name in tool.parameters.get("required", ()):
            if _is_made_up(value, tool.parameters["properties"][name], known):
                return None
        elif value in (None, "") or (
            isinstance(value, str) and _squeezed(value) not in _squeezed(known)
        ):
            continue
        arguments[name] = value
    return ToolCall(new_call_id(), tool.name, _json(arguments))


def _is_made_up(value: Any, schema: Json, known: str) -> bool:
    """An amount, a proper name or an identifier that it was never told."""
    if schema.get("type") == "number":
        told = re.findall(r"\d+(?:\.\d+)?", f"{known.replace(',', '')} {known.replace(',', '.')}")
        return abs(value) not in map(float, told)
    if not isinstance(value, str):
        return False
    known, words = _squeezed(known), re.findall(r"[^\W\d]{3,}", value)
    if value[:1].isupper() and 0 < len(words) <= 4 and not any(w.lower() in known for w in words):
        return True
    return any(_squeezed(identifier) not in known for identifier in _IDENTIFIER.findall(value))


def _squeezed(text: str) -> str:
    return re.sub(r"[ -]", "", text).lower()


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _for_calls(request: ModelRequest) -> list[tuple[str, str]]:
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
        f"When no call is needed, or the task is done, reply {OPEN}[]{CLOSE}"
    )
    turns = [("system", system.lstrip())]
    for message in request.messages:
        if isinstance(message, Reply) and message.calls:
            turns.append(("assistant", _written(message.calls)))
        elif isinstance(message, ToolMessage):
            turns.append(("user", f"{message.call.name} returned: {message.text}"))
        else:
            turns.append(("assistant" if isinstance(message, Reply) else "user", message.text))
    return _alternating(turns)


def _for_answer(request: ModelRequest) -> Prompt:
    turns = [("system", request.system)] if request.system else []
    for message in request.messages:
        if isinstance(message, ToolMessage):
            turns.append(("user", f"{message.call.name} returned: {message.text}"))
        elif isinstance(message, UserMessage):
            turns.append(("user", message.text))
        elif not message.calls:
            turns.append(("assistant", message.text))
    if isinstance(request.messages[-1], ToolMessage) and not request.output:
        turns.append(("user", "Report the outcome in one plain sentence, with its details."))
    grammar = f"start: answer\nanswer: {_held_to(request.output)}" if request.output else None
    return Prompt(_alternating(turns), grammar)


def _alternating(turns: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """Many chat templates refuse two turns of one role in a row."""
    return [
        (role, "\n\n".join(text for _, text in group))
        for role, group in groupby(turns, key=lambda turn: turn[0])
    ]


def _brief(schema: Any) -> Any:
    return {key: value for key, value in schema.items() if key != "additionalProperties"}


def _written(calls: Sequence[ToolCall]) -> str:
    listed = [{"name": c.name, "arguments": json_object(c.arguments) or {}} for c in calls]
    return f"{OPEN}{json.dumps(listed, ensure_ascii=False)}{CLOSE}"


def _call_grammar(tools: Sequence[ToolSpec], insist: bool) -> str:
    rules = [f'start: "{OPEN}[]" | ' + " | ".join(f"c{n}" for n in range(len(tools)))]
    for number, tool in enumerate(tools):
        rules.append(f'c{number}: {json.dumps(_opening(tool.name))} a{number} "}}]"')
        rules.append(
            f"a{number}: {_held_to(_filled_in(tool.parameters) if insist else tool.parameters)}"
        )
    return "\n".join(rules)


def _filled_in(schema: Json) -> Json:
    """With its optional strings required. Left free, a model skips an identifier that it was given;
    what it makes up in place of one is dropped afterwards."""
    text = {"type": "string"}
    optional = {
        name: text | {"maxLength": 60}
        for name, spec in schema.get("properties", {}).items()
        if spec.get("anyOf") == [text, {"type": "null"}]
    }
    required = list(dict.fromkeys([*schema.get("required", ()), *optional]))
    return schema | {"properties": schema.get("properties", {}) | optional, "required": required}


def _held_to(schema: Json) -> str:
    """`lenient` skips the keywords that a grammar cannot express; validation still checks those."""
    return f"%json {json.dumps(schema | {'x-guidance': _SPACING | {'lenient': True}})}"
