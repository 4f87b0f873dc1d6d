"""Telling the values that a model was given from those that it made up."""

import re
from typing import Any

from retinue.messages import Json, Reply
from retinue.models.base import ModelRequest, ToolSpec
from retinue.models.prompting import as_json

_IDENTIFIER = re.compile(r"[A-Za-z]{0,20}(?:\d ?){5}[\d ]*\w*")
_NOBODY = {"i", "me", "my", "you", "user", "unknown", "none", "null", "n/a", "name", "string"}
NAME = 4
"""Text of up to this many words is taken to name something. Longer text is the model's own."""


def has_identifier(text: str) -> bool:
    return bool(_IDENTIFIER.search(text))


def occurs(value: str, text: str) -> bool:
    return _squeezed(value) in _squeezed(text)


def grounded(arguments: Json, tool: ToolSpec, request: ModelRequest) -> Json | None:
    """Without the optional arguments that it made up; None if it made up a needed one."""
    said = [message.text for message in request.messages if not isinstance(message, Reply)]
    known, kept = "\0".join([request.system, as_json(tool.parameters), *said]), {}
    for name, value in arguments.items():
        schema = tool.parameters.get("properties", {}).get(name, {})
        if name in tool.parameters.get("required", ()):
            if _is_made_up(name, value, schema, known):
                return None
        elif value in (None, "") or (isinstance(value, str) and not occurs(value, known)):
            continue
        kept[name] = value
    return kept


def _is_made_up(name: str, value: Any, schema: Json, known: str) -> bool:
    """An amount, a name, a file or an identifier that it was never told."""
    if schema.get("type") == "number":
        told = re.findall(r"\d+(?:\.\d+)?", f"{known.replace(',', '')} {known.replace(',', '.')}")
        return abs(value) not in map(float, told)
    if not isinstance(value, str) or "enum" in schema:
        return False
    words = re.findall(r"[^\W\d]{3,}", value)
    if value.strip().lower() in {*_NOBODY, "", name.lower()}:
        return True
    if re.fullmatch(r"\S+\.\w{1,4}", value):
        return not occurs(value.rpartition("/")[2], known)
    if 0 < len(value.split()) <= NAME and words and not any(occurs(w, known) for w in words):
        return True
    return not all(occurs(code, known) for code in re.findall(r"\b(?=\w*\d)\w{3,}", value))


def _squeezed(text: str) -> str:
    return re.sub(r"[ -]", "", text).lower()
