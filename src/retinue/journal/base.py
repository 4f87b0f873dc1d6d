"""What every kind of store provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from hashlib import sha256
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from retinue.errors import StoreError, UnknownSession
from retinue.events import Command, Event, Send, Status
from retinue.journal.blobs import Blobs
from retinue.journal.codec import Cursor, damaged, decode_leniently
from retinue.messages import Json

StoredStatus = Status | Literal["running", "interrupted", "queued"]
UNFINISHED: tuple[StoredStatus, ...] = ("running", "interrupted", "queued")
"""The statuses of a session that is not at rest."""
TITLE = 200
ALL = 2**31
"""A limit that no session reaches."""
Watcher = Callable[[Event | None], None]
"""A callback for when a session has changed, which is given a delta if there is one."""
Inbox = list[tuple[int, Command]]
"""Posts from an inbox, each with its rising number."""


def without_password(url: str) -> str:
    """Return a URL without its password, for showing. The query goes too, since it can hold one."""
    scheme, _, rest = url.partition("://")
    authority, slash, path = rest.partition("/")
    user, at, host = authority.partition("@")
    shown = f"{user.partition(':')[0]}@{host}" if at and "?" not in user else authority
    return f"{scheme}://{shown}{slash}{path}".partition("?")[0]


def unknown_session(session: str, location: str) -> UnknownSession:
    return UnknownSession(
        f"There is no session {session!r} in the store {location}. Check the id and the store."
    )


def refuse_newer(location: str, version: int, known: int) -> None:
    if version > known:
        raise StoreError(
            f"The store {location} has format {version}, and this retinue reads up to {known}. "
            "Upgrade retinue."
        )


class Profile(Struct, frozen=True):
    """What is stored about a session when it starts."""

    agent: str
    owner: str | None = None
    metadata: Json = {}
    origin: Json = {}
    """How to rebuild the agent, for a session that a project folder started."""


class SessionInfo(Profile, frozen=True, kw_only=True):
    """A stored session's profile, with its id, title, status and times."""

    id: str
    title: str
    """The start of its first message."""
    status: StoredStatus
    """How the session stands.

    `interrupted` is a turn whose process died or was suspended; `resume` goes on with it. A
    `queued` session of a PostgreSQL store has a post that no process has yet taken up.
    """
    created: float
    updated: float

    @property
    def profile(self) -> Profile:
        return Profile(self.agent, self.owner, self.metadata, self.origin)


def renews_origin(profile: Profile, post: Command | None, is_held: bool) -> bool:
    """Whether the stored origin is brought up to date, as it must be once its folder has moved."""
    if isinstance(post, Send):
        return bool(profile.origin)
    is_local = bool(profile.origin.get("folder")) and "cluster" not in profile.origin
    return is_local and not is_held


def decode_info(
    session: str, status: Any, title: str, created: float, updated: float, profile: str | bytes
) -> SessionInfo:
    try:
        stored = asdict(decode_leniently(profile, Profile))
    except msgspec.DecodeError as error:
        raise damaged(f"Session {session}", f"its profile is unreadable ({error})") from None
    return SessionInfo(
        **stored, id=session, title=title, status=status, created=created, updated=updated
    )


class Holding(Struct, frozen=True, gc=False):
    """Names one holding of a session's lease."""

    key: int
    epoch: int
    was_paused: bool = False
    """Whether its last holder left it with every open call waiting."""


class PastTurn(NamedTuple):
    """Where the events of a turn are, for when a history no longer holds it."""

    number: int
    token: str
    first: int
    last: int


class Snapshot(NamedTuple):
    """A session's history as bytes, with the turns that it has newly left out."""

    data: bytes
    turns: list[PastTurn]


def token_digest(token: str) -> bytes:
    """A message's token as the index of past turns holds it, since a key may be any length."""
    return sha256(token.encode()).digest()[:16]


class Write(Struct):
    """One session's share of a group commit."""

    session: str
    holding: Holding
    first: int
    """The sequence number of the first body."""
    bodies: list[bytes]
    taken: int
    """The number of the last post taken.

    Posts up to it are deleted, along with the storing of what they caused.
    """
    release: StoredStatus | None = None
    """The status with which to give the lease up, unless the inbox holds more."""
    force: bool = False
    """Whether to give the lease up whatever the inbox holds."""
    deltas: list[Event] = []
    """Deltas for readers on other machines. They are not stored."""
    blobs: Blobs = {}
    snapshot: Snapshot | None = None


class Journal(ABC):
    """A store of sessions: events, one lease each, and an inbox that anyone may post to.

    Wherever a method takes an owner, another owner's session is treated as missing.
    """

    spans_machines = False
    """Whether several machines share it.

    If so, a living holder's lease can lapse, and `watch` tells of changes and deltas.
    """

    @abstractmethod
    async def acquire(
        self, session: str, profile: Profile, after: Cursor, post: Command | None
    ) -> tuple[Holding | None, list[Event], Inbox]:
        """Take the lease if it is free, else put `post` in the inbox; and read after a cursor.

        Only a `Send` creates a session.
        """

    @abstractmethod
    async def write(self, writes: Sequence[Write], sync: bool) -> list[Inbox | None]:
        """Store the writes in one transaction; with `sync`, safe from a power cut.

        Each gets None if its epoch is stale, else the posts that stopped its release.
        """

    @abstractmethod
    async def inbox(self, holdings: Sequence[Holding]) -> dict[int, Inbox]:
        """The waiting posts of these sessions, by key. Their holder calls it again and again."""

    @abstractmethod
    def forget(self, holding: Holding) -> None:
        """Stop using a lease in this process, whether or not its release could be stored."""

    def watch(self, session: str, hear: Watcher) -> AbstractContextManager[None]:
        return nullcontext()

    @abstractmethod
    async def read(self, session: str, owner: str | None, after: Cursor, limit: int) -> list[Event]:
        """The events after a cursor, which name their blobs and do not hold them."""

    @abstractmethod
    async def snapshot(self, session: str, owner: str | None) -> bytes | None:
        """Return the latest snapshot that was stored, if any."""

    @abstractmethod
    async def past_turn(self, session: str, which: str | int) -> PastTurn | None:
        """A turn that a snapshot has left out, by its token or its number. Its token is empty."""

    @abstractmethod
    async def blobs(self, session: str, digests: Collection[str]) -> Blobs: ...

    @abstractmethod
    async def posts(self, session: str) -> list[Command]:
        """What waits in a session's inbox, the oldest first."""

    @abstractmethod
    async def info(self, session: str, owner: str | None) -> SessionInfo: ...

    @abstractmethod
    async def sessions(
        self, owner: str | None, status: StoredStatus | None, limit: int
    ) -> list[SessionInfo]:
        """List sessions, the most recently changed first."""

    @abstractmethod
    async def restore(
        self, info: SessionInfo, bodies: Sequence[bytes], blobs: Blobs, posts: Sequence[Command]
    ) -> bool:
        """Add a whole session from another store, unless its id is taken."""

    @abstractmethod
    async def delete(self, session: str, owner: str | None) -> None:
        """Delete a session. Any holder of its lease can store nothing more."""

    @abstractmethod
    async def prune(self, before: float) -> int:
        """Delete the finished sessions that last changed before a time, and count them."""
