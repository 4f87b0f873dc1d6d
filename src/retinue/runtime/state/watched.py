"""Lists and dicts that report each use, so that a change can be credited to the code that made it.

A plain list or dict inside one becomes watched when it is handed out, unless other code holds it.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from yaml.representer import Representer, SafeRepresenter

OnUse = Callable[[], object]
_lock = threading.RLock()
"""Keeps an item in its place while it is swapped for a watched one."""


def _unwatched() -> None:
    """What a copy reports to."""


class WatchedList(list[Any]):
    on_use: OnUse = staticmethod(_unwatched)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            self.use_all()
            return super().__getitem__(place)
        self.on_use()
        return _hand_out(list, self, place, self.on_use)

    def use_all(self) -> None:
        self.on_use()
        with _lock:
            for place in range(super().__len__()):
                _hand_out(list, self, place, self.on_use)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, (), None, iter(self)


class WatchedDict(dict[str, Any]):
    on_use: OnUse = staticmethod(_unwatched)

    def __getitem__(self, key: str) -> Any:
        return _hand_out(dict, self, key, self.use(key))

    def get(self, key: str, default: Any = None) -> Any:
        on_use = self.use(key)
        with _lock:
            return _hand_out(dict, self, key, on_use) if super().__contains__(key) else default

    def setdefault(self, key: str, default: Any = None) -> Any:
        on_use, watched = self.use(key), _WATCHED.get(type(default))
        with _lock:
            super().setdefault(key, watched(default) if watched else default)
            return _hand_out(dict, self, key, on_use)

    def update(self, *others: Any, **values: Any) -> None:
        for key, value in dict(*others, **values).items():
            self[key] = value

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self

    def use(self, key: str) -> OnUse:
        """Report a use of one item, and return what that item reports to."""
        self.on_use()
        return self.on_use

    def use_all(self) -> None:
        self.on_use()
        for key in list(super().keys()):
            self.get(key)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class Values(WatchedDict):
    """The dict that `ctx.state` gives. It reports the key under which each use is."""

    on_key: Callable[[str], object] | None = None

    def use(self, key: str) -> OnUse:
        on_use = partial(self.on_key, key) if self.on_key else _unwatched
        on_use()
        return on_use


_WATCHED: dict[type, type] = {list: WatchedList, dict: WatchedDict}


def _hand_out(base: Any, holder: Any, place: Any, on_use: OnUse) -> Any:
    with _lock:
        # The holder's reference and this one. With no other, nobody can notice the swap.
        is_unshared = sys.getrefcount(base.__getitem__(holder, place)) == 2
        item = base.__getitem__(holder, place)
        if is_unshared and type(item) in _WATCHED:
            item = _WATCHED[type(item)](item)
            base.__setitem__(holder, place, item)
    if isinstance(item, WatchedList | WatchedDict):
        item.on_use = on_use
    return item


def _report(kind: type, names: str, report: Callable[[Any, tuple[Any, ...]], object]) -> None:
    """Have these inherited methods report before they run."""

    def reporting(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: Any, *args: Any, **options: Any) -> Any:
            report(self, args)
            if method in (list.extend, list.__iadd__):  # They may run a slow generator.
                args = tuple(map(list, args))
            with _lock:
                return method(self, *args, **options)

        return call

    for name in names.split():
        setattr(kind, name, reporting(getattr(kind, name)))


_report(
    WatchedList,
    "append extend insert pop remove clear sort reverse index count "
    "__setitem__ __delitem__ __iadd__ __imul__ __contains__ __len__",
    lambda self, args: self.on_use(),
)
_report(WatchedList, "copy __iter__ __reversed__ __add__", lambda self, args: self.use_all())
_report(
    WatchedDict, "pop __setitem__ __delitem__ __contains__", lambda self, args: self.use(args[0])
)
_report(WatchedDict, "keys __iter__ __len__", lambda self, args: self.on_use())
_report(WatchedDict, "items values copy clear popitem __or__", lambda self, args: self.use_all())

# PyYAML, unlike json and pydantic, goes by exact types.
for _representer in (SafeRepresenter, Representer):
    _representer.add_multi_representer(WatchedList, SafeRepresenter.represent_list)
    _representer.add_multi_representer(WatchedDict, SafeRepresenter.represent_dict)
