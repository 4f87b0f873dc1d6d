"""Server-sent events, cut at any byte."""

from retinue.errors import ModelError

MAX_EVENT = 64 * 2**20


class EventSplitter:
    """Gives the data of each complete event. Comments, ids and event names are dropped."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, block: bytes) -> list[bytes]:
        if self._rest:
            self._rest += block
            if len(self._rest) > MAX_EVENT:
                raise ModelError(f"it sent an event of over {MAX_EVENT // 2**20} MB")
            if b"\n" not in block:
                return []
            block = bytes(self._rest)
        if b"\r" in block:
            block = block.replace(b"\r\n", b"\n")
        *events, rest = block.split(b"\n\n")
        self._rest[:] = rest
        return [
            data
            for event in events
            if (data := event[6:] if event[:6] == b"data: " and 10 not in event else _data(event))
        ]

    def finish(self) -> list[bytes]:
        """Return the data of an unterminated last event.

        Some servers leave out the last blank line.
        """
        return self.feed(b"\n\n") if self._rest else []


class WholeBody:
    """Stands in for `EventSplitter` when a server does not stream. Its body is the one event."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []

    def feed(self, block: bytes) -> list[bytes]:
        self._blocks.append(block)
        return []

    def finish(self) -> list[bytes]:
        return [b"".join(self._blocks)]


def _data(event: bytes) -> bytes:
    lines = event.split(b"\n")
    return b"\n".join(line[5:].removeprefix(b" ") for line in lines if line.startswith(b"data:"))
