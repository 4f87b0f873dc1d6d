"""Combining two changes to one JSON value."""

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from operator import eq
from typing import Any, Literal

from msgspec.json import decode, encode

from retinue.errors import ToolError
from retinue.runtime.history.records import Change

ABSENT: Any = object()
"""Stands for a key that is not there."""
Use = Literal["use", "probe", "changed"]
"""What a watched value reports: a use, one that reads no value, or the end of a change."""
Clash = Callable[[Any, Any, Any], Any]


def value_of(data: bytes | None) -> Any:
    return ABSENT if data is None else decode(data)


def encoded(values: dict[str, Any], key: str) -> bytes | None:
    """An item as JSON, or None if it is absent. Raises `ValueError`."""
    from retinue.runtime.shapes.schema import to_json

    value = dict.get(values, key, ABSENT)
    if value is ABSENT:
        return None
    if not isinstance(key, str):
        raise ValueError(f"{key!r} is not a string")
    return encode(to_json({key: value})[key])


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def merged(before: Any, after: Any, current: Any, clash: Clash) -> Any:
    """`current`, with the change from `before` to `after` made to it.

    Where both have changed, maps merge by key, and lists gain, lose and edit the same items. For
    other values, `clash` is given the same three.
    """
    if current == before:
        return after
    if after == before:
        return current
    kind = type(current)
    if kind not in (dict, list) or any(
        side is not ABSENT and type(side) is not kind for side in (before, after)
    ):
        return clash(before, after, current)
    before, after = (kind() if side is ABSENT else side for side in (before, after))
    if kind is list:
        return _merged_lists(before, after, current, clash)
    values = {
        key: merged(
            before.get(key, ABSENT), after.get(key, ABSENT), current.get(key, ABSENT), clash
        )
        for key in current | after
    }
    return {key: value for key, value in values.items() if value is not ABSENT}


def shifted(before: Any, after: Any, current: Any) -> Any:
    """Resolve a clash: a number moves by the same amount, and anything else stays as it is."""
    start, end = (0 if side is ABSENT else side for side in (before, after))
    if all(map(is_number, (start, end, current))):
        return current + (end - start)
    return current


def later_unless_number(before: Any, after: Any, current: Any) -> Any:
    """Resolve a clash in favour of `after`, but raise `ToolError` for two numbers.

    Nothing shows whether a number was added to or replaced.
    """
    if is_number(after) and is_number(current):
        raise ToolError(
            "A number in the state was changed here and by other code at once, through a value "
            "that was stored and kept. Get a plain list or dict from ctx.state.setdefault, or read "
            "ctx.state again after each await."
        )
    return after


def by_key(changes: list[Change]) -> dict[str, list[Change]]:
    grouped: dict[str, list[Change]] = {}
    for change in changes:
        grouped.setdefault(change.key, []).append(change)
    return grouped


def net_effect(changes: list[Change]) -> Any:
    """What one author's changes to a key come to, without any that others made in between."""
    value = value_of(changes[0].before)
    for _, before, after, _ in changes:
        value = merged(value_of(before), value_of(after), value, shifted)
    return value


def _merged_lists(
    before: list[Any], after: list[Any], current: list[Any], clash: Clash
) -> list[Any]:
    kept = list(current)
    added = list(after)
    lost = {}
    for place, item in enumerate(before):
        if item in added:
            added.remove(item)
        else:
            lost[place] = item
    for place, item in lost.items():
        edited = after[place] if place < len(after) else ABSENT
        is_edit = type(item) in (dict, list) and type(edited) is type(item) and edited in added
        target = kept.index(item) if item in kept else place
        if is_edit and target < len(kept) and type(kept[target]) is type(item):
            kept[target] = merged(item, edited, kept[target], clash)
            added.remove(edited)
        elif item in kept:
            del kept[target]
    return kept + added


def put(holder: Any, key: Any, value: Any) -> None:
    """Set an item. A list or map is changed in place, since code may be holding it.

    It goes through the built-in types' methods, so a watched list does not take it for a use.
    """
    base: Any = dict if isinstance(holder, dict) else list
    old = dict.get(holder, key, ABSENT) if base is dict else base.__getitem__(holder, key)
    if value is ABSENT:
        dict.pop(holder, key, None)
    elif isinstance(old, dict) and type(value) is dict:
        for inner in [*dict.keys(old) - value.keys(), *value]:
            put(old, inner, value.get(inner, ABSENT))
    elif isinstance(old, list) and type(value) is list:
        if not all(map(eq, list.copy(old), value, strict=False)):
            list.__setitem__(old, slice(None), _rearranged(list.copy(old), value))
        shared = min(list.__len__(old), len(value))
        for place in range(shared):
            put(old, place, value[place])
        list.__setitem__(old, slice(shared, None), value[shared:])
    else:
        base.__setitem__(holder, key, value)


def _rearranged(items: list[Any], wanted: list[Any]) -> list[Any]:
    """Move each item to where its value now stands, since code may be holding it.

    The items that equal none are taken to have been edited, and keep their order.
    """
    from retinue.runtime.shapes.schema import to_json

    places: defaultdict[bytes, deque[int]] = defaultdict(deque)
    for place, item in enumerate(items):
        with suppress(ValueError):  # What JSON cannot hold equals nothing.
            places[encode(to_json(item), order="sorted")].append(place)
    sources = []
    for value in wanted:
        equal = places[encode(value, order="sorted")]
        sources.append(equal.popleft() if equal else None)
    taken = set(sources)
    edited = (item for place, item in enumerate(items) if place not in taken)
    return [
        next(edited, value) if source is None else items[source]
        for source, value in zip(sources, wanted, strict=True)
    ]
