"""Where pydantic accepts a value as something that its writer did not mean.

It reads `true` as the number 1. And it ignores unknown keys, so an object that is wrong for one
member of a union passes as another that needs less. Both show when what was written is compared
with the JSON Schema and with the dump of what it was read as.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from retinue.messages import Json

_BOOLEAN, _BOOLEAN_BYTES = re.compile("true|false"), re.compile(b"true|false")


class Place(NamedTuple):
    """One value within what was written."""

    path: tuple[str | int, ...]
    written: Any
    read: Any
    """The value's counterpart in the dump, or None."""
    options: list[Json]
    """The schemas that it may fit."""


class Outline:
    """A JSON Schema, seen through its references and unions."""

    def __init__(self, schema: Json) -> None:
        self._definitions: Json = schema.get("$defs", {})
        self._top = self._options(schema)
        parts = list(_parts(schema))
        self.fields = {name for part in parts for name in part.get("properties", ())}
        """The names of the fields, at any depth."""
        self._has_number = any(map(_is_number, parts))
        self._has_rivals = any(sum(map(_is_container, self._options(part))) > 1 for part in parts)

    def allows(self, kind: str) -> bool:
        """Whether the whole value may be of this JSON type."""
        return any(option.get("type") == kind for option in self._top)

    def may_misread(self, text: str | bytes) -> bool:
        """Whether this text might be misread.

        It is a cheap test, which spares most values the comparison.
        """
        if self._has_rivals or not self._has_number:
            return self._has_rivals
        return bool(_BOOLEAN.search(text) if isinstance(text, str) else _BOOLEAN_BYTES.search(text))

    def places(self, written: Any, read: Any) -> Iterator[Place]:
        """Each boolean, object and list in what was written."""
        waiting = [Place((), written, read, self._top)]
        for place in waiting:
            yield place
            for key, value, counterpart in _children(place.written, place.read):
                if isinstance(value, bool | dict | list):
                    inner = [o for outer in place.options for o in self._options(_at(outer, key))]
                    distinct = list({id(option): option for option in inner}.values())
                    waiting.append(Place((*place.path, key), value, counterpart, distinct))

    def _options(self, schema: Any) -> list[Json]:
        if not isinstance(schema, dict):
            return [{}] if schema else []
        if "$ref" in schema:
            return self._options(self._definitions.get(schema["$ref"].rpartition("/")[2], True))
        members = schema.get("anyOf") or schema.get("oneOf")
        return [o for member in members for o in self._options(member)] if members else [schema]


def is_boolean_for_number(place: Place) -> bool:
    if not isinstance(place.written, bool) or not any(map(_is_number, place.options)):
        return False
    return type(place.read) in (int, float) or not any(map(_allows_boolean, place.options))


def is_wrong_member(place: Place) -> bool:
    """Whether an object was read as the wrong member of a union.

    That is so if the member kept none of its keys, or another knows as many.
    """
    members = [option for option in place.options if option.get("type") == "object"]
    if len(members) < 2 or not (isinstance(place.written, dict) and place.written):
        return False
    kept = place.written.keys() & (place.read if isinstance(place.read, dict) else ())
    for member in members:
        fields = member.get("properties", {})
        known = place.written.keys() & fields
        has_other_tag = any(
            fields[key].get("const", place.written[key]) != place.written[key]
            for key in known & kept
        )
        if known - kept and len(known) >= len(kept) and not has_other_tag:
            return True
    return not kept


def _parts(schema: Any) -> Iterator[Json]:
    """A schema and every schema within it."""
    if isinstance(schema, dict):
        yield schema
        for key in ("properties", "patternProperties", "$defs"):
            yield from _parts(list(schema.get(key, {}).values()))
        for key in ("anyOf", "oneOf", "prefixItems", "items", "additionalProperties"):
            yield from _parts(schema.get(key))
    elif isinstance(schema, list):
        for inner in schema:
            yield from _parts(inner)


def _children(written: Any, read: Any) -> Iterator[tuple[str | int, Any, Any]]:
    if isinstance(written, dict):
        read = read if isinstance(read, dict) else {}
        yield from ((key, value, read.get(key)) for key, value in written.items())
    elif isinstance(written, list):
        read = dict(enumerate(read)) if isinstance(read, list) else {}
        yield from ((index, value, read.get(index)) for index, value in enumerate(written))


def _at(schema: Json, key: str | int) -> Any:
    """The schema of an item or a field, if there is one."""
    if isinstance(key, int):
        first = schema.get("prefixItems", ())
        return first[key] if key < len(first) else schema.get("items")
    by_pattern = next(iter(schema.get("patternProperties", {}).values()), None)
    return schema.get("properties", {}).get(key, by_pattern or schema.get("additionalProperties"))


def _is_container(schema: Json) -> bool:
    return schema.get("type") in ("object", "array")


def _is_number(schema: Json) -> bool:
    listed = any(type(choice) in (int, float) for choice in schema.get("enum", ()))
    return listed or schema.get("type") in ("integer", "number")


def _allows_boolean(schema: Json) -> bool:
    if "enum" in schema:
        return any(isinstance(choice, bool) for choice in schema["enum"])
    return bool(schema.get("type", "boolean") == "boolean")
