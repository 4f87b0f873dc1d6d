"""The public `Session`: the kernel plus the default hooks."""

import asyncio
import logging
import os
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Generic

import msgspec

from retinue.budget import Budget
from retinue.compaction import Compaction
from retinue.delegation.flows import call_for_value
from retinue.delegation.transfer import Cast, Floor, Speaking
from retinue.errors import ConfigError, InvalidAnswer, StoreError, UnknownSession
from retinue.events import Answer, Cancel, Event, Post, Request, Resume, Send, Submitted
from retinue.following import Follower
from retinue.journal import UNFINISHED, Lease, Profile, acquire
from retinue.messages import Json, Media, well_formed
from retinue.models import Model, Models
from retinue.models.choice import Choice
from retinue.permissions.approval import Approval
from retinue.permissions.policy import parse_rules
from retinue.result import Result, result_of
from retinue.runtime.agent import Agent, Output, speak
from retinue.runtime.answers import check_fit, check_taken, open_request
from retinue.runtime.calls import execute
from retinue.runtime.driver import Driver
from retinue.runtime.guards import MaxTurns, Once, Repeats
from retinue.runtime.history import History
from retinue.runtime.hooks import Chain, Hook
from retinue.runtime.limits import Limits
from retinue.runtime.requests import send
from retinue.runtime.run import Listener, Run, Setup
from retinue.store import Location, Store

if TYPE_CHECKING:
    from retinue.cluster import Cluster

log = logging.getLogger("retinue")

EXPLAIN = 5.0
"""Seconds in a pool's queue after which the reason is looked for."""
_DEFAULT_LIMITS = Limits()


class Session(Generic[Output]):
    """One conversation with an agent, kept in a store. At rest it holds nothing to close.

    Args:
        id: Reopens that session, or starts it.
        store: A `Store`, or its location.
        model: The main agent's model, in place of its own.
        default_model: For a main agent that names none, or only a tier such as `sonnet`.
        models: Aliases, such as `{"haiku": "ollama:qwen3"}`.
        deps: The application's own objects, for tools. They are never stored.
        owner: Stored when the session starts. Only the same owner, or none, can reopen it.
        metadata: JSON data, stored when the session starts.
        hooks: For every agent in the tree.
        cluster: A pool whose workers run the session, with their own agent, model and hooks.
    """

    def __init__(
        self,
        agent: Agent[Output],
        *,
        id: str | None = None,
        store: Store | Location = None,
        model: Choice | None = None,
        default_model: str | None = None,
        models: Mapping[str, Choice] | None = None,
        deps: Any = None,
        owner: str | None = None,
        metadata: Json | None = None,
        limits: Limits = _DEFAULT_LIMITS,
        hooks: Sequence[Hook] = (),
        cluster: "Cluster | None" = None,
        origin: Json | None = None,
    ) -> None:
        if not isinstance(agent, Agent):
            raise ConfigError(f"A session needs an Agent, not {agent!r}. A skill has `as_agent`.")
        if id is not None and not (isinstance(id, str) and id.isprintable() and 0 < len(id) <= 200):
            raise ConfigError(f"A session id is 1 to 200 printable characters, not {id!r}.")
        self.agent, self.id = agent, id or _token()
        self.store = store if isinstance(store, Store) else Store(store)
        if cluster and not origin:  # So that the command line, too, can hand it to those workers.
            origin = {"folder": "", "agent": agent.name, "cluster": msgspec.to_builtins(cluster)}
        self._profile = Profile(agent.name, owner, _plain(metadata, "metadata"), origin or {})
        self.cluster = cluster
        if cluster:
            cluster.journal(self.store)
        self._listeners: list[Listener] = []
        self._follower = Follower(self._listeners)
        chosen = Models(models or {}, model or agent.model, default_model)
        chain = _default_hooks(_is_traced()).plus(hooks)
        self._setup = Setup(
            self.id,
            self.store.location,
            deps,
            limits,
            chain,
            chosen,
            self._listeners,
            call_for_value,
        )
        self._history: History | None = None
        """The fold so far. An operation takes it while it runs, so none is ever shared."""
        self._driver: Driver | None = None
        self._suspends = 0

    @property
    def origin(self) -> Json:
        """How the command line can rebuild its agent; empty unless a project made it."""
        return self._profile.origin

    @property
    def model(self) -> Model:
        """The main agent's model. Raises `ConfigError` if it cannot be used."""
        return self._setup.models.main

    async def send(
        self, prompt: str, media: Sequence[Media] = (), *, key: str | None = None
    ) -> Result[Output]:
        """Give the agent a message, and return when the session is at rest.

        A message whose `key` the session has had starts nothing, and gives the first one's result.
        """
        if not isinstance(prompt, str) or not prompt.strip():
            raise ConfigError(f"The prompt must be some text, not {prompt!r}.")
        if not self.cluster:
            self._check_model()
        return await self._advance(Send(key or _token(), well_formed(prompt), tuple(media)))

    async def approve(
        self,
        request: str | None = None,
        arguments: Json | None = None,
        *,
        always: bool | str = False,
    ) -> Result[Output]:
        """Let a call run, with other `arguments` if given. The id is optional if one is open.

        With `always`, such calls need no approval for the rest of the session: those of the
        request's own `grant`, or of the rules given.
        """
        edited = None if arguments is None else _plain(arguments, "arguments")
        grant = (
            [rule.text for rule in parse_rules(always, False)] if isinstance(always, str) else []
        )
        if always is True:
            asked = open_request(await self._read(), request, self.id)
            request, grant = asked.id, list(asked.grant)
            if not grant:
                raise InvalidAnswer(
                    f"Request {request} is of a kind that always asks. Approve it once."
                )
        return await self._settle(
            request, Answer(_token(), "", "approve", "", edited, tuple(grant))
        )

    async def deny(self, request: str | None = None, reason: str = "") -> Result[Output]:
        return await self._settle(request, Answer(_token(), "", "deny", well_formed(reason or "")))

    async def answer(
        self, request: str | None, text: str, *, key: str | None = None
    ) -> Result[Output]:
        """Answer a question, or supply the result of a call whose outcome is unknown.

        `key` is stored as the answer's token, by which its sender can tell that it counted.
        """
        return await self._settle(request, Answer(key or _token(), "", "answer", well_formed(text)))

    async def resume(self) -> Result[Output]:
        """Go on after a crash, a suspend, a provider's failure or a limit that is now raised."""
        return await self._advance(Resume())

    async def cancel(self) -> Result[Output]:
        """Stop the turn, wherever it runs, and any queued messages. The conversation is kept."""
        return await self._advance(Cancel())

    async def suspend(self) -> Result[Output]:
        """Stop running in this process, once the effects in flight end. `resume` goes on."""
        self._suspends += 1
        if driver := self._driver:
            driver.suspend()
            while self._driver is driver:
                await asyncio.sleep(0.005)
        return await self.result()

    async def work(self) -> None:
        """For a worker: do in this process whatever is left to do, and nothing new."""
        suspends = self._suspends
        history = await self._read()
        if history.open_turn:
            self._check_model()  # A worker that lacks a key must not end a turn half done.
        if suspends == self._suspends:
            await self._run_here(history, None)

    async def cancel_under(self, lease: Lease, history: History) -> None:
        """For whoever already holds the lease. It starts nothing."""
        await self._drive(lease, history, Cancel(), suspended=True)

    async def stream(self, action: str | Awaitable[Result[Output]]) -> AsyncIterator[Event]:
        """Send a message, and yield the whole tree's events until the session is at rest.

        To stream anything else, pass that: `session.stream(session.approve())`. A stored event is
        yielded once it is committed. Leaving the loop early suspends the session.
        """
        events: list[Event] = []
        arrived = asyncio.Event()
        last = 0

        def listen(event: Event) -> None:
            events.append(event)
            arrived.set()

        self._listeners.append(listen)
        work = asyncio.ensure_future(self.send(action) if isinstance(action, str) else action)
        work.add_done_callback(lambda _: arrived.set())
        try:
            while events or not work.done():
                await arrived.wait()
                arrived.clear()
                batch, events = events, []
                lease = self._driver.run.lease if self._driver else None
                for event in batch:
                    if event.seq:
                        if event.seq <= last:  # Another operation on this session saw it too.
                            continue
                        last = event.seq
                        if lease and last > lease.committed:
                            await lease.commit()
                    yield event
            work.result()
        except GeneratorExit:
            if self._driver and self._driver.task is work:  # Not whatever has begun since.
                self._driver.suspend()
                await asyncio.wait([work])
            raise
        finally:
            self._listeners.remove(listen)
            if work.cancel():
                await asyncio.wait([work])

    async def result(self) -> Result[Output]:
        """How the latest turn stands, without running anything."""
        return self._result(await self._read())

    async def pending(self) -> list[Request]:
        return list((await self._read()).pending.values())

    async def state(self) -> Json:
        return deepcopy((await self._read()).state)

    async def events(self, after: int = 0) -> list[Event]:
        return await self.store.events(self.id, after=after, owner=self._profile.owner)

    def _check_model(self) -> None:
        """A missing key is reported before anything is stored. A flow may need no model itself."""
        if self.agent.kind == "agent":
            name = self.model.name
            if self._profile.origin:
                self._profile.origin["chosen_model"] = name

    async def _read(self) -> History:
        history, self._history = self._history or History(), None
        history.extend(await self.events(history.length))
        self._history = history
        return history

    async def _settle(self, request_id: str | None, answer: Answer) -> Result[Output]:
        history = await self._read()
        request = open_request(history, request_id, self.id)
        check_fit(request, answer)
        if not self.cluster:
            self._check_model()
        answer = msgspec.structs.replace(answer, request=request.id)
        return await self._advance(answer, turn=next(reversed(history.turns)))

    async def _advance(self, post: Post, *, turn: str = "") -> Result[Output]:
        history, self._history = self._history or History(), None
        if self.cluster:
            await self._run_on(self.cluster, history, post)
        else:
            await self._run_here(history, post)
        self._history = history
        if isinstance(post, Answer):
            check_taken(history, post)
        return self._result(history, post.token if isinstance(post, Send) else turn)

    async def _run_here(self, history: History, post: Post | None) -> None:
        """Run the session if its lease is free. Else leave the post for the holder, and follow."""
        journal, suspends = self.store.journal, self._suspends
        # A `Resume` must not outlast the run that is under way, and try it again if it fails.
        mailed = None if isinstance(post, Resume) else post
        lease, _ = await self._acquire(history, mailed)
        if lease:
            return await self._drive(lease, history, post, suspended=suspends != self._suspends)
        with self._follower.watching(journal, self.id) as change:
            while not lease:
                if isinstance(post, Answer):
                    check_taken(history, post)
                if suspends != self._suspends:
                    return
                await change()
                deltas = self._follower.take_deltas()
                lease, events = await self._acquire(history, None)
                self._retell(events, deltas)
        await self._drive(lease, history, None, suspended=suspends != self._suspends)

    async def _run_on(self, cluster: "Cluster", history: History, post: Post) -> None:
        """Leave the post for the pool, and follow until the session is at rest."""
        journal, profile, suspends = self.store.journal, self._profile, self._suspends
        with suppress(UnknownSession):  # A message creates it, and any other post is refused below.
            history.extend(await self.events(history.length))
        mailed = None if isinstance(post, Resume) and not history.resumable_turn else post
        with self._follower.watching(journal, self.id) as change:
            if isinstance(post, Cancel):  # It needs no worker, unless one holds the session.
                lease, events = await self._acquire(history, post)
                self._retell(events, [])
                if lease:
                    await self.cancel_under(lease, history)
            else:
                await cluster.submit(self.store, self.id, profile, history.length, mailed)
            self._follower.tell([], [Submitted(path="", time=time.time())])
            explain_at = time.monotonic() + EXPLAIN
            while suspends == self._suspends:
                deltas = self._follower.take_deltas()
                status = (await journal.info(self.id, profile.owner)).status
                history.extend(events := await self.events(history.length))
                self._retell(events, deltas)
                if status not in UNFINISHED:
                    return
                if isinstance(post, Answer):
                    check_taken(history, post)
                if status != "running" and time.monotonic() > explain_at:
                    explain_at += 12 * EXPLAIN
                    if obstacle := await cluster.obstacle(self.id):
                        log.warning(f"Session {self.id} waits. {obstacle}")
                await change()

    async def _acquire(
        self, history: History, post: Post | None
    ) -> tuple[Lease | None, list[Event]]:
        journal = self.store.journal
        lease, events = await acquire(journal, self.id, self._profile, history.length, post)
        try:
            history.extend(events)
        except StoreError:
            if lease:
                await lease.release("paused" if lease.grant.was_paused else "failed", force=True)
            raise
        return lease, events

    def _retell(self, events: list[Event], deltas: list[Event]) -> None:
        if not self._driver:  # Else the listeners hear it all at first hand.
            self._follower.tell(events, deltas)

    async def _drive(
        self, lease: Lease, history: History, post: Post | None, *, suspended: bool
    ) -> None:
        driver = self._driver = Driver(Run(self._setup, lease, history), self.agent)
        if suspended:
            driver.suspend()
        if lease.may_lapse:
            self._listeners.append(lease.publish)
        try:
            await driver.advance(post)
        finally:
            self._follower.told = lease.committed
            if lease.may_lapse:
                self._listeners.remove(lease.publish)
            if self._driver is driver:
                self._driver = None
        if lease.error:
            raise lease.error
        history.forget_unsaved_state()

    def _result(self, history: History, token: str = "") -> Result[Output]:
        turn, output = history.turns.get(token) or history.turn, self.agent.output
        if turn and self.agent.transfers:  # The type is that of the agent that answered.
            output = Cast.of(self.agent).agents.get(turn.agent, self.agent).output
        if token in history.queue or (token and token not in history.turns):
            return Result(self.id, "paused", pending=list(history.pending.values()))
        return result_of(self.id, history, turn, output.load if output else None)


def _is_traced() -> bool:
    return "opentelemetry.trace" in sys.modules and import_module("retinue.tracing").is_on()


@cache
def _default_hooks(traced: bool) -> Chain:
    tracing = [import_module("retinue.tracing").Tracing()] if traced else []
    guards = (Speaking(), Budget(), *tracing, MaxTurns(), Repeats(), Once(), Approval())
    return Chain((Floor(), Compaction()), guards, (speak, send, execute))


def _token() -> str:
    return os.urandom(6).hex()


def _plain(data: Json | None, what: str) -> Json:
    try:
        return msgspec.json.decode(msgspec.json.encode(data), type=dict) if data else {}
    except (TypeError, ValueError, msgspec.MsgspecError) as error:
        raise ConfigError(f"The {what} must be a JSON object: {error}.") from None
