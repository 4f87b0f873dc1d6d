"""Values that code has put in the state and still holds, as after `state["items"] = items`.

A plain list cannot report its use. So once a second author uses its key, a watched twin takes its
place in the state, and the two are kept alike. Any other change to the original is its keeper's.
"""

import sys
from collections import Counter
from collections.abc import Iterable
from operator import is_
from typing import Any

from retinue.runtime.shapes.schema import to_json
from retinue.runtime.state.merging import later_unless_number, merged, put, shifted
from retinue.runtime.state.watched import WATCHED


class Pair[Keeper]:
    """A plain list or dict, its twin, and the items that each had when they were last alike."""

    def __init__(self, original: Any, keeper: Keeper) -> None:
        self.keeper = keeper
        self.original = original
        self._original_items = _items(original)
        self.twin = WATCHED[type(original)](self._original_items)
        self._twin_items = _items(self.twin)

    def has_changed(self) -> bool:
        return not _is_same(_items(self.original), self._original_items)

    def update_twin(self, pairs: Iterable[AnyPair[Keeper]]) -> None:
        self._original_items = _items(self.original)
        items = _swapped(self._original_items, {id(one.original): one.twin for one in pairs})
        _carry_over(self._twin_items, items, self.twin)
        self._twin_items = items

    def update_original(self, pairs: Iterable[AnyPair[Keeper]]) -> None:
        now = _items(self.twin)
        if not _is_same(now, self._twin_items):
            originals = {id(one.twin): one.original for one in pairs}
            self._original_items = _swapped(now, originals)
            _carry_over(_swapped(self._twin_items, originals), self._original_items, self.original)
            self._twin_items = now


class ObjectPair[Keeper]:
    """A model or the like, whose twin is its JSON. Changes pass only from the object to that."""

    def __init__(self, original: Any, keeper: Keeper) -> None:
        self.keeper = keeper
        self.original = original
        self._seen = to_json(original)
        twin = to_json(original)
        self.twin = WATCHED[type(twin)](twin) if type(twin) in WATCHED else original

    def has_changed(self) -> bool:
        try:
            return self.twin is not self.original and to_json(self.original) != self._seen
        except ValueError:  # `update_twin` raises it.
            return True

    def update_twin(self, pairs: Iterable[AnyPair[Keeper]]) -> None:
        now = to_json(self.original)
        clash = shifted if isinstance(self.original, Counter) else later_unless_number
        put([self.twin], 0, merged(self._seen, now, to_json(self.twin), clash))
        self._seen = now

    def update_original(self, pairs: Iterable[AnyPair[Keeper]]) -> None:
        """Leave the object as it is, since JSON cannot be written back into one."""


type AnyPair[Keeper] = Pair[Keeper] | ObjectPair[Keeper]


class Kept[Keeper]:
    """The kept values under one key of the state."""

    def __init__(self) -> None:
        self.keepers: list[Keeper] = []
        self.pairs: dict[int, AnyPair[Keeper]] = {}
        """By the identity of the original."""

    def adopt(self, holder: Any, place: Any, keeper: Keeper) -> None:
        """Give a twin to each value that is kept, in an item and below it."""
        base: Any = dict if isinstance(holder, dict) else list
        is_kept = sys.getrefcount(base.__getitem__(holder, place)) > 2
        item = base.__getitem__(holder, place)
        can_change = type(item).__hash__ is None
        if is_kept and can_change and type(item) not in WATCHED.values():
            if keeper not in self.keepers:
                self.keepers.append(keeper)
            if id(item) not in self.pairs:
                kind = Pair if type(item) in WATCHED else ObjectPair
                self.pairs[id(item)] = kind(item, keeper)
            item = self.pairs[id(item)].twin
            base.__setitem__(holder, place, item)
        if isinstance(item, dict):
            for key in list(dict.keys(item)):
                self.adopt(item, key, keeper)
        elif isinstance(item, list):
            for index in range(list.__len__(item)):
                self.adopt(item, index, keeper)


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
