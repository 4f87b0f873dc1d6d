"""Copying a session to another store, so that no request can be approved in both."""

from msgspec.structs import replace

from retinue.errors import StoreError
from retinue.events import Cancel, Event, TurnStarted
from retinue.journal import Lease, Profile, StoredStatus, acquire
from retinue.journal.blobs import Blobs
from retinue.journal.codec import round_trip
from retinue.runtime.agent import Agent
from retinue.runtime.history import History
from retinue.session.session import Session, runner_of
from retinue.session.store import Store


async def copy_session(session: str, source: Store, target: Store) -> bool:
    """Copy a session to another store.

    An unfinished one goes on in the target, and is then cancelled in the source. Returns False if
    the target already has it, so it is safe to repeat.
    """
    reader = source.reader(session)
    history = await reader.open()
    lease, fresh = await acquire(source.journal, session, Profile(""), history.cursor, None)
    if lease is None:
        raise StoreError(f"Session {session} is running. Copy it once it is at rest.")
    try:
        await reader.fold(history, fresh)
        events = await reader.events()
        blobs = Blobs()
        bodies = [round_trip(event, blobs)[0] for event in events]
        info = await source.info(session)
        # It is no longer its pool's, whose workers use the old store.
        origin = {key: value for key, value in info.origin.items() if key != "cluster"}
        info = replace(
            info, status=_status(lease, history), origin=origin if origin.get("folder") else {}
        )
        copied = await target.journal.restore(info, bodies, blobs, lease.mail)
        # One store can go by two names, and then it is this very lease that shows.
        if not copied and (await target.info(session)).status == "running":
            raise StoreError(
                f"Session {session} runs in {target.location}. Is that the same store?"
            )
        if not copied and not _continues(await target.events(session), events, history):
            raise StoreError(
                f"{target.location} has another session {session}, or an older copy of it. "
                "Delete one of the two."
            )
    except BaseException:
        await lease.release(_status(lease, history), force=True)
        raise
    runner = runner_of(Session(Agent(info.agent), id=session, store=source))
    await runner.drive(lease, history, Cancel(), suspended=True)
    return copied


def _status(lease: Lease, history: History) -> StoredStatus:
    return "paused" if lease.holding.was_paused else history.status_if_stopped


def _continues(copy: list[Event], original: list[Event], history: History) -> bool:
    """Whether a copy starts with the original's events.

    A source that was cancelled after an earlier copy ends differently, in the same turn, so then
    only the starts of turns are compared.
    """
    kind = TurnStarted if history.status == "cancelled" else Event
    theirs, ours = ([e for e in events if isinstance(e, kind)] for events in (copy, original))
    return theirs[: len(ours)] == ours
