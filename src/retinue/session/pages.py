"""A few turns of a session at a time, so that looking at it costs the same however old it is."""

from dataclasses import dataclass

from retinue.events import Event
from retinue.journal import Cursor
from retinue.runtime.history import History
from retinue.runtime.history.reader import Reader
from retinue.runtime.history.records import turn_number

TURNS = 20


@dataclass(frozen=True)
class Page:
    """Some turns in a row, with how the whole session stands."""

    history: History
    earlier: int
    """How many turns come before them."""
    events: list[Event]
    """The events of these turns. They name their blobs, and do not hold them."""


async def read_page(reader: Reader, before: int | None = None, turns: int = TURNS) -> Page:
    """The turns before one, or else the latest. Turns count from 1."""
    history = await reader.open()
    end = min(before or history.turn_count + 1, history.turn_count + 1)
    numbers = range(max(end - turns, 1), end)
    return Page(history, numbers.start - 1, await _events_of(reader, history, numbers))


async def recent_events(reader: Reader, turns: int) -> list[Event]:
    """The events of the latest turns, back to the oldest that may yet go on."""
    history = await reader.open()
    unfinished = [turn_number(one.path) for one in (*history.open_turns, *history.resumable)]
    first = min([max(history.turn_count - turns + 1, 1), *unfinished])
    return await _events_of(reader, history, range(first, history.turn_count + 1))


async def _events_of(reader: Reader, history: History, numbers: range) -> list[Event]:
    is_latest = numbers.stop > history.turn_count
    wanted = numbers[:1] if is_latest else numbers
    places = [place for number in wanted if (place := await reader.find_turn(history, number))]
    if not places:
        return []
    last = history.length if is_latest else max(place.last for place in places)
    return [
        event
        async for page in reader.pages(Cursor(places[0].first - 1), last)
        for event in page
        if turn_number(event.path) in numbers
    ]
