"""A history as bytes, so that opening a session need not fold all its events.

A snapshot is a cache. One that is damaged, or that other code wrote, is not used.
"""

import io
import pickle
import zlib
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

from msgspec import Struct

from retinue import __version__, events, messages
from retinue.messages import Media
from retinue.runtime.history import records
from retinue.runtime.history.history import History


def snapshot_of(history: History) -> bytes:
    output = io.BytesIO()
    _Writer(output, protocol=5).dump(history)
    data = output.getvalue()
    return _checksum(data) + data


def restored(snapshot: bytes) -> History | None:
    """The history in a snapshot, or None if that cannot be used."""
    data = snapshot[4:]
    if snapshot[:4] != _checksum(data):
        return None
    try:
        history = _Reader(io.BytesIO(data)).load()
    except pickle.UnpicklingError:
        return None
    return history if isinstance(history, History) else None


class _Writer(pickle.Pickler):
    """A pickler that leaves out the data of attachments that are stored as blobs."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Media and value.blob:
            return Media, (value.mime, b"", value.blob)
        return NotImplemented


class _Reader(pickle.Unpickler):
    """An unpickler that builds only a history's data classes, so a snapshot can run no code."""

    def find_class(self, module: str, name: str) -> Any:
        if found := _classes().get((module, name)):
            return found
        if (module, name) == ("msgspec._utils", "rebuild"):  # How msgspec pickles an event.
            return lambda kind, values: kind(**values)
        raise pickle.UnpicklingError(f"A snapshot cannot hold {module}.{name}.")


@cache
def _classes() -> dict[tuple[str, str], type]:
    defined = [
        kind
        for module in (events, messages, records)
        for kind in vars(module).values()
        if isinstance(kind, type) and kind.__module__ == module.__name__
    ]
    return {(kind.__module__, kind.__name__): kind for kind in (History, *defined)}


@cache
def _layout() -> int:
    """A checksum that changes with the release, and with any field that a snapshot may hold."""
    names = [(name, _fields_of(kind)) for name, kind in _classes().items()]
    return zlib.crc32(repr((__version__, names)).encode())


def _fields_of(kind: type) -> list[str]:
    if issubclass(kind, Struct):
        return list(kind.__struct_fields__)
    if is_dataclass(kind):
        return [field.name for field in fields(kind)]
    return list(vars(History()) if kind is History else getattr(kind, "_fields", ()))


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data, _layout()).to_bytes(4)
