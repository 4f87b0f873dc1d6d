"""Lists and dicts that report each use, so that a change can be credited to the code that made it.

A plain list or dict inside one becomes watched when it is handed out, unless other code holds it.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from yaml.representer import Representer, SafeRepresenter

from retinue.errors import ToolError
from retinue.runtime.shapes.schema import to_json
from retinue.runtime.state.merging import Use

OnUse = Callable[[Use], object]
_lock = threading.RLock()
"""The lock that keeps an item in its place while it is swapped for a watched one."""


def _unwatched(use: Use) -> None:
    """Ignore a use. This is what a copy reports to."""


class WatchedList(list[Any]):
    """A list that reports each use to `on_use`."""

    on_use: OnUse = staticmethod(_unwatched)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            self.use_all()
            return super().__getitem__(place)
        self.on_use("use")
        return _hand_out(list, self, place, self.on_use)

    def use_all(self) -> None:
        self.on_use("use")
        with _lock:
            for place in range(super().__len__()):
                _hand_out(list, self, place, self.on_use)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, (), None, iter(self)


class WatchedDict(dict[Any, Any]):
    """A dict that reports each use to `on_use`."""

    on_use: OnUse = staticmethod(_unwatched)

    def __getitem__(self, key: Any) -> Any:
        on_use = self._use(key, "use")
        return _hand_out(dict, self, self._stored(key), on_use)

    def __contains__(self, key: Any) -> bool:
        self._use(key, "probe")
        return super().__contains__(self._stored(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._change(key, dict.__setitem__, value)

    def __delitem__(self, key: Any) -> None:
        self._change(key, dict.__delitem__)

    def pop(self, key: Any, *default: Any) -> Any:
        return self._change(key, dict.pop, *default)

    def get(self, key: Any, default: Any = None) -> Any:
        on_use = self._use(key, "use")
        with _lock:
            key = self._stored(key)
            return _hand_out(dict, self, key, on_use) if super().__contains__(key) else default

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if type(default).__hash__ is None and type(default) not in (*WATCHED, *WATCHED.values()):
            raise ToolError(
                f"setdefault cannot keep a {type(default).__name__} in the state: the next call "
                "would get plain JSON data. Give it a list or a dict; or make your object from the "
                "stored value, change it, and assign it back."
            )
        on_use = self._use(key, "probe")
        watched = WATCHED.get(type(default))
        with _lock:
            key = self._stored(key)
            super().setdefault(key, watched(default) if watched else default)
            return _hand_out(dict, self, key, on_use)

    def update(self, *others: Any, **values: Any) -> None:
        for key, value in dict(*others, **values).items():
            self[key] = value

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self

    def use_all(self) -> None:
        self.on_use("use")
        for key in list(super().keys()):
            self.get(key)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    def _use(self, key: Any, use: Use) -> OnUse:
        """Report a use of one item, and return what that item reports to."""
        self.on_use(use)
        return self.on_use

    def _change(self, key: Any, method: Callable[..., Any], *args: Any) -> Any:
        on_use = self._use(key, "probe")
        with _lock:
            result = method(self, self._stored(key), *args)
        on_use("changed")
        return result

    def _stored(self, key: Any) -> Any:
        """Return a key as the dict holds it.

        A key such as 42 has become "42" if it was stored, and must still find its item.
        """
        if isinstance(key, str) or super().__contains__(key):
            return key
        with suppress(ValueError):
            (text,) = to_json({key: None})
            if super().__contains__(text):
                return text
        return key


class Values(WatchedDict):
    """The dict that `ctx.state` gives. It reports the key under which each use is."""

    on_key: Callable[[str, Use], object] | None = None

    def _use(self, key: Any, use: Use) -> OnUse:
        on_use = partial(self.on_key, key) if self.on_key else _unwatched
        on_use(use)
        return on_use


WATCHED: dict[type, type] = {list: WatchedList, dict: WatchedDict}


def _hand_out(base: Any, holder: Any, place: Any, on_use: OnUse) -> Any:
    with _lock:
        # The holder's reference and this one. With no other, nobody can notice the swap.
        is_unshared = sys.getrefcount(base.__getitem__(holder, place)) == 2
        item = base.__getitem__(holder, place)
        if is_unshared and type(item) in WATCHED:
            item = WATCHED[type(item)](item)
            base.__setitem__(holder, place, item)
    if isinstance(item, WatchedList | WatchedDict):
        item.on_use = on_use
    return item


def _report(kind: type, names: str, *, hands_out: bool = False, changes: bool = False) -> None:
    """Have these inherited methods report their use."""

    def reporting(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: Any, *args: Any, **options: Any) -> Any:
            if method in (list.extend, list.__iadd__):  # They may run a slow generator.
                args = tuple(map(list, args))
            if hands_out:
                self.use_all()
            else:
                self.on_use("use")
            with _lock:
                result = method(self, *args, **options)
            if changes:
                self.on_use("changed")
            return result

        return call

    for name in names.split():
        setattr(kind, name, reporting(getattr(kind, name)))


_report(WatchedList, "append extend insert pop remove clear sort reverse", changes=True)
_report(WatchedList, "__setitem__ __delitem__ __iadd__ __imul__", changes=True)
_report(WatchedList, "index count __contains__ __len__")
_report(WatchedList, "copy __iter__ __reversed__ __add__", hands_out=True)
_report(WatchedDict, "keys __iter__ __len__")
_report(WatchedDict, "items values copy __or__", hands_out=True)
_report(WatchedDict, "clear popitem", hands_out=True, changes=True)

# PyYAML, unlike json and pydantic, goes by exact types.
for _representer in (SafeRepresenter, Representer):
    _representer.add_multi_representer(WatchedList, SafeRepresenter.represent_list)
    _representer.add_multi_representer(WatchedDict, SafeRepresenter.represent_dict)
