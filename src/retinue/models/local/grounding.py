"""Telling the values that a model was given from those that it made up."""

import re
from collections.abc import Collection
from typing import Any

from retinue.messages import Json, Reply
from retinue.models.attachments import full_text
from retinue.models.base import ModelRequest, ToolSpec
from retinue.models.local.prompting import as_json

_IDENTIFIER = re.compile(r"[A-Za-z]{0,20}(?:\d ?){5}[\d ]*\w*")
_FILE = re.compile(r"[\w./~-]+\.[A-Za-z]\w{0,3}")
_PATH = re.compile(r"[\w.~-]*(?:/[\w.~-]+)+/?")
_NOBODY = {"i", "me", "my", "you", "user", "unknown", "none", "null", "n/a", "name", "string"}
NAME = 4
"""The most words of a text that is taken to name something. Longer text is the model's own."""


def has_identifier(text: str) -> bool:
    return bool(_IDENTIFIER.search(text))


def occurs(value: str, text: str) -> bool:
    return _squeezed(value) in _squeezed(text)


def made_up(arguments: Json, tool: ToolSpec, request: ModelRequest) -> list[str]:
    """The names of the arguments whose values the model was never given."""
    said = [full_text(message) for message in request.messages if not isinstance(message, Reply)]
    told = "\0".join([request.system, *said])
    known = f"{told}\0{as_json(tool.parameters)}"

    def is_made_up(name: str, value: Any) -> bool:
        if isinstance(value, str) and _PATH.fullmatch(value) and _has_every_part(told, value):
            return False
        if name in tool.parameters.get("required", ()):
            schema = tool.parameters.get("properties", {}).get(name, {})
            return _is_made_up(name, value, schema, known)
        return isinstance(value, str) and not occurs(value, known)

    return [name for name, value in arguments.items() if is_made_up(name, value)]


def without(names: Collection[str], tool: ToolSpec) -> ToolSpec:
    """The tool with no place for these optional arguments."""
    fields = tool.parameters.get("properties", {})
    kept = {name: schema for name, schema in fields.items() if name not in names}
    closed = {"properties": kept, "additionalProperties": False}
    return ToolSpec(tool.name, tool.description, tool.parameters | closed)


def with_names_of(text: str, tool: ToolSpec) -> ToolSpec | None:
    """The tool with its needed strings held to the proper names in a text, if it has enough."""
    names = list(dict.fromkeys(re.findall(r"(?<=[a-z,] )[A-Z]\w+(?: [A-Z]\w+)*", text)))
    fields = tool.parameters.get("properties", {})
    needed = [n for n in tool.parameters.get("required", ()) if fields[n].get("type") == "string"]
    if not 0 < len(needed) <= len(names):
        return None
    held = fields | {name: {"enum": names} for name in needed}
    return ToolSpec(tool.name, tool.description, tool.parameters | {"properties": held})


def _is_made_up(name: str, value: Any, schema: Json, known: str) -> bool:
    """Whether a value is an amount, name, file or identifier that the model was never told."""
    if schema.get("type") == "number":
        told = re.findall(r"\d+(?:\.\d+)?", f"{known.replace(',', '')} {known.replace(',', '.')}")
        return abs(value) not in map(float, told)
    if not isinstance(value, str) or "enum" in schema:
        return False
    words = re.findall(r"[^\W\d]{3,}", value)
    if value.strip().lower() in {*_NOBODY, "", name.lower()}:
        return True
    if _FILE.fullmatch(value):
        return not occurs(value, known)
    if 0 < len(value.split()) <= NAME and words and not any(occurs(w, known) for w in words):
        return True
    return not all(occurs(code, known) for code in re.findall(r"\b(?=\w*\d)\w{3,}", value))


def _has_every_part(text: str, path: str) -> bool:
    """Whether a text has every part of a path.

    Each must be a whole word, since "old" is in "folder". A leading slash is of the first part.
    """
    parts = [part for part in re.findall(r"(?:^/)?[^/]+", path) if part != "."]
    return ".." not in parts and all(
        re.search(rf"(?i)(?<![\w.-]){re.escape(part)}(?!\.?[\w-])", text) for part in parts
    )


def _squeezed(text: str) -> str:
    return re.sub(r"[ -]", "", text).lower()
