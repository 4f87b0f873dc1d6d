"""Combining two changes to one JSON value."""

from collections.abc import Callable
from typing import Any

from msgspec.json import decode

ABSENT: Any = object()
"""Stands for a key that is not there."""
Clash = Callable[[Any, Any, Any], Any]


def value_of(data: bytes | None) -> Any:
    return ABSENT if data is None else decode(data)


def merged(before: Any, after: Any, current: Any, clash: Clash) -> Any:
    """`current`, with the change from `before` to `after` made to it.

    Where both have changed, maps merge by key, and lists gain and lose the same items. For other
    values, `clash` is given the same three.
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
        return _merged_lists(before, after, current)
    values = {
        key: merged(
            before.get(key, ABSENT), after.get(key, ABSENT), current.get(key, ABSENT), clash
        )
        for key in current | after
    }
    return {key: value for key, value in values.items() if value is not ABSENT}


def shifted(before: Any, after: Any, current: Any) -> Any:
    """For a clash: a number moves by the same amount, and anything else stays as it is."""
    start, end = (0 if side is ABSENT else side for side in (before, after))
    if all(type(side) in (int, float) for side in (start, end, current)):
        return current + (end - start)
    return current


def overwritten(before: Any, after: Any, current: Any) -> Any:
    """For a clash: the later change wins."""
    return after


def _merged_lists(before: list[Any], after: list[Any], current: list[Any]) -> list[Any]:
    kept, added = list(current), list(after)
    for item in before:
        if item in added:
            added.remove(item)
        elif item in kept:
            kept.remove(item)
    return kept + added


def put(holder: Any, key: Any, value: Any) -> None:
    """Set an item. A list or map is changed in place, since code may be holding it."""
    if value is ABSENT:
        holder.pop(key, None)
        return
    old = holder.get(key) if isinstance(holder, dict) else holder[key]
    if type(old) is dict and type(value) is dict:
        for inner in old | value:
            put(old, inner, value.get(inner, ABSENT))
    elif type(old) is list and type(value) is list:
        shared = min(len(old), len(value))
        for place in range(shared):
            put(old, place, value[place])
        old[shared:] = value[shared:]
    else:
        holder[key] = value
