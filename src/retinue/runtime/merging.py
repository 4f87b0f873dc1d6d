"""Combining two changes to one JSON value."""

from typing import Any

from msgspec.json import decode

ABSENT: Any = object()
"""Stands for a key that is not there."""


def value_of(data: bytes | None) -> Any:
    return ABSENT if data is None else decode(data)


def merged(before: Any, after: Any, current: Any) -> Any:
    """`current`, with the change from `before` to `after` made to it.

    Where both have changed, maps merge by key, lists gain and lose the same items, and numbers move
    by the same amount. Anything else stays as it is.
    """
    if current == before:
        return after
    if after == before:
        return current
    for kinds, empty in (((dict,), {}), ((list,), []), ((int, float), 0)):
        sides: list[Any] = [empty if side is ABSENT else side for side in (before, after)]
        if all(type(side) in kinds for side in (*sides, current)):
            return _merged_alike(sides[0], sides[1], current)
    return current


def _merged_alike(before: Any, after: Any, current: Any) -> Any:
    if isinstance(current, dict):
        pairs = (
            (key, merged(*(side.get(key, ABSENT) for side in (before, after, current))))
            for key in current | after
        )
        return {key: value for key, value in pairs if value is not ABSENT}
    if not isinstance(current, list):
        return current + (after - before)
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
