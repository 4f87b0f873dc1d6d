"""Changes to JSON values, so that adding to a long list does not store the list again.

The values are compact JSON text, and only the levels on the way to a change are parsed.
"""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Raw
from msgspec.json import Decoder, decode, encode

from retinue.events import Edit, StateChanged, StateRead

SHORT = 200
"""Bytes up to which a value is stored whole."""
MOST = 50
"""Edits to one value beyond which it is stored whole."""
Path = tuple[str | int, ...]

_members = Decoder(dict[str, Raw]).decode
_items = Decoder(list[Raw]).decode


def edits_between(key: str, before: bytes | None, after: bytes | None) -> tuple[Edit, ...]:
    """Return the edits that turn one value of a key into another. None stands for no value."""
    if before == after:
        return ()
    if after is None:
        return (Edit("delete", (key,)),)
    edits = tuple(_edits((key,), before, after))
    return edits if len(edits) <= MOST else (Edit("set", (key,), decode(after)),)


def edits_in(event: StateChanged | StateRead) -> list[Edit]:
    """An event's changes, in whichever format it has them."""
    whole = [Edit("set", (key,), value) for key, value in event.values.items()]
    return [*whole, *(Edit("delete", (key,)) for key in event.removed), *event.edits]


def edited(values: Mapping[str, bytes | None], edits: Sequence[Edit]) -> dict[str, bytes | None]:
    """The keys that these edits change, with their new values."""
    changed: dict[str, bytes | None] = {}
    for edit in edits:
        key = str(edit.path[0])
        changed[key] = _applied(changed.get(key, values.get(key)), edit, edit.path[1:])
    return changed


def _edits(path: Path, before: bytes | None, after: bytes) -> Iterator[Edit]:
    opening = after[:1]
    if before == after:
        return
    if before is None or len(before) <= SHORT or before[:1] != opening:
        yield Edit("set", path, decode(after))
    elif opening == b'"' and after.startswith(before[:-1]):
        yield Edit("extend", path, decode(opening + after[len(before) - 1 :]))
    elif opening == b"[" and after.startswith(before[:-1] + b","):
        yield Edit("extend", path, decode(opening + after[len(before) :]))
    elif opening == b"[":
        yield from _list_edits(path, _items(before), _items(after))
    elif opening == b"{":
        yield from _map_edits(path, _members(before), _members(after))
    else:
        yield Edit("set", path, decode(after))


def _list_edits(path: Path, before: list[Raw], after: list[Raw]) -> Iterator[Edit]:
    if after and after[0] != before[0] and after[0] in before:  # As a queue loses its oldest.
        gone = before.index(after[0])
        yield Edit("splice", (*path, 0), [], gone)
        before = before[gone:]
    shared = min(len(before), len(after))
    start = next((n for n in range(shared) if before[n] != after[n]), shared)
    end = next((n for n in range(shared - start) if before[~n] != after[~n]), shared - start)
    old = before[start : len(before) - end]
    new = after[start : len(after) - end]
    if len(old) == len(new):
        for place, (was, now) in enumerate(zip(old, new, strict=True), start):
            yield from _edits((*path, place), bytes(was), bytes(now))
    else:
        yield Edit("splice", (*path, start), [decode(item) for item in new], len(old))


def _map_edits(path: Path, before: dict[str, Raw], after: dict[str, Raw]) -> Iterator[Edit]:
    if [name for name in before | after if name in after] != list(after):  # They were reordered.
        yield Edit("set", path, decode(encode(after)))
        return
    for name in before:
        if name not in after:
            yield Edit("delete", (*path, name))
    for name, value in after.items():
        if before.get(name) != value:
            old = bytes(before[name]) if name in before else None
            yield from _edits((*path, name), old, bytes(value))


def _applied(data: bytes | None, edit: Edit, path: Path) -> bytes | None:
    """Apply one edit to a JSON value.

    Raises `LookupError` or `ValueError` if the value has no such place.
    """
    if not path and edit.action != "extend":
        return encode(edit.value) if edit.action == "set" else None
    if data is None:
        raise LookupError(edit.path)
    if not path:
        joint = b"," if isinstance(edit.value, list) and data != b"[]" else b""
        return data[:-1] + joint + encode(edit.value)[1:]
    place = path[0]
    if isinstance(place, int):
        items = _items(data)
        if edit.action == "splice" and len(path) == 1:
            items[place : place + edit.count] = [Raw(encode(item)) for item in edit.value]
        else:
            items[place] = Raw(_applied(bytes(items[place]), edit, path[1:]) or b"null")
        return encode(items)
    members = _members(data)
    old = bytes(members[place]) if place in members else None
    if new := _applied(old, edit, path[1:]):
        members[place] = Raw(new)
    else:
        members.pop(place, None)
    return encode(members)
