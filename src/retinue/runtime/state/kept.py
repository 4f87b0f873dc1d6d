"""Values that code has put in the state and still holds, as after `state["items"] = items`.

A plain list cannot report its use. So once a second author uses its key, a watched twin takes its
place in the state, and the two are kept alike. Any other change to the original is its keeper's.
"""

import sys
from contextlib import suppress
from operator import is_
from typing import Any

from retinue.runtime.state.merging import encoded
from retinue.runtime.state.watched import WATCHED


class Pair[Keeper]:
    """A plain list or dict, its twin, and the items that each had when they were last alike."""

    def __init__(self, original: Any, keeper: Keeper) -> None:
        self.keeper = keeper
        self.original = original
        self.original_items = _items(original)
        self.twin = WATCHED[type(original)](self.original_items)
        self.twin_items = _items(self.twin)


class Kept[Keeper]:
    """The kept values under one key of the state."""

    def __init__(self) -> None:
        self.keepers: list[Keeper] = []
        self._pairs: dict[int, Pair[Keeper]] = {}
        """By the identity of the original."""
        self._objects: dict[int, tuple[Keeper, Any, bytes | None]] = {}
        """Models and the like, which can have no twin: the keeper, the object and its JSON."""

    def adopt(self, holder: Any, place: Any, keeper: Keeper) -> None:
        """Note what is kept in an item and below it, and give each such list or dict its twin."""
        base: Any = dict if isinstance(holder, dict) else list
        is_kept = sys.getrefcount(base.__getitem__(holder, place)) > 2
        item = base.__getitem__(holder, place)
        if is_kept and type(item).__hash__ is None and type(item) not in WATCHED.values():
            if keeper not in self.keepers:
                self.keepers.append(keeper)
            if type(item) not in WATCHED:
                self._objects.setdefault(id(item), (keeper, item, encoded({"": item}, "")))
                return
            item = self._pairs.setdefault(id(item), Pair(item, keeper)).twin
            base.__setitem__(holder, place, item)
        if isinstance(item, dict):
            for key in list(dict.keys(item)):
                self.adopt(item, key, keeper)
        elif isinstance(item, list):
            for index in range(list.__len__(item)):
                self.adopt(item, index, keeper)

    def update_originals(self) -> None:
        """Make each change to a twin to its original too."""
        for pair in self._pairs.values():
            now = _items(pair.twin)
            if not _is_same(now, pair.twin_items):
                originals = {id(one.twin): one.original for one in self._pairs.values()}
                before, after = (_swapped(side, originals) for side in (pair.twin_items, now))
                _carry_over(before, after, pair.original)
                pair.original_items = after
                pair.twin_items = now

    def changed(self) -> list[Pair[Keeper]]:
        """The pairs whose originals their keepers have changed."""
        pairs = self._pairs.values()
        return [one for one in pairs if not _is_same(_items(one.original), one.original_items)]

    def update_twin(self, pair: Pair[Keeper]) -> None:
        twins = {id(one.original): one.twin for one in self._pairs.values()}
        pair.original_items = _items(pair.original)
        items = _swapped(pair.original_items, twins)
        _carry_over(pair.twin_items, items, pair.twin)
        pair.twin_items = items

    def keeper_of_changed_object(self) -> Keeper | None:
        """The keeper of an object that has changed since this was last asked."""
        found = None
        for identity, (keeper, value, before) in self._objects.items():
            with suppress(ValueError):  # The state reports it.
                if (now := encoded({"": value}, "")) != before:
                    self._objects[identity] = (keeper, value, now)
                    found = keeper
        return found


def _items(container: Any) -> Any:
    """A plain, shallow copy, made without reporting a use."""
    return dict(dict.items(container)) if isinstance(container, dict) else list.copy(container)


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return _is_same([*one, *one.values()], [*other, *other.values()])
    return len(one) == len(other) and all(map(is_, one, other, strict=True))


def _swapped(items: Any, by_identity: dict[int, Any]) -> Any:
    if isinstance(items, dict):
        return {key: by_identity.get(id(item), item) for key, item in items.items()}
    return [by_identity.get(id(item), item) for item in items]


def _carry_over(before: Any, after: Any, target: Any) -> None:
    """Make a change to `target`, and leave what a thread has added to it meanwhile."""
    if isinstance(target, list):
        list.__setitem__(target, slice(len(before)), after)
        return
    for key in before.keys() - after.keys():
        dict.pop(target, key, None)
    for key, item in after.items():
        if key not in before or before[key] is not item:
            dict.__setitem__(target, key, item)
