"""The public `Session`: the kernel plus the default hooks."""

import os
from collections.abc import AsyncGenerator, Awaitable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from retinue.delegation.flows import call_for_value
from retinue.delegation.transfer import TransferGraph
from retinue.errors import ConfigError, InvalidAnswer, UnknownSession
from retinue.events import Answer, Cancel, Command, Event, Request, Resume, Send
from retinue.journal import Profile
from retinue.messages import (
    MAX_DEPTH,
    Json,
    Media,
    as_text,
    checked_media,
    is_too_deep,
    well_formed,
)
from retinue.models import Model, Models
from retinue.models.resolve import Choice
from retinue.permissions.policy import parse_rules
from retinue.runtime.agent import Agent
from retinue.runtime.approvals import check_fit, open_request
from retinue.runtime.driver import check_agent
from retinue.runtime.edited_calls import is_edit
from retinue.runtime.extension import Hook
from retinue.runtime.history import History
from retinue.runtime.history.records import CallRecord
from retinue.runtime.limits import Limits
from retinue.runtime.run import Setup
from retinue.session.defaults import default_hooks
from retinue.session.pool import Cluster
from retinue.session.result import Result, pending_of, result_of, result_while_queued
from retinue.session.runner import Runner
from retinue.session.store import Label, Location, Store, label_text
from retinue.session.streaming import events_of

_DEFAULT_LIMITS = Limits()


class Session[Output = str]:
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
        owner: Label | None = None,
        metadata: Json | None = None,
        limits: Limits = _DEFAULT_LIMITS,
        hooks: Sequence[Hook] = (),
        cluster: Cluster | None = None,
        origin: Json | None = None,
    ) -> None:
        if not isinstance(agent, Agent):
            raise ConfigError(f"A session needs an Agent, not {agent!r}. A skill has `as_agent`.")
        if id is not None and not (isinstance(id, str) and id.isprintable() and 0 < len(id) <= 200):
            raise ConfigError(f"A session id is 1 to 200 printable characters, not {id!r}.")
        self.agent = agent
        self.id = id or _token()
        self.store = store if isinstance(store, Store) else Store(store)
        if cluster and not origin:  # So that the command line, too, can hand it to those workers.
            origin = {"folder": "", "agent": agent.name, "cluster": msgspec.to_builtins(cluster)}
        self._profile = Profile(
            agent.name, label_text(owner, "owner"), _plain(metadata, "metadata"), origin or {}
        )
        self.cluster = cluster
        if cluster:
            cluster.journal(self.store)
        chosen = Models(models or {}, model or agent.model, default_model)
        chain = default_hooks().plus(hooks)
        self._setup = Setup(
            self.id,
            self.store.location,
            deps,
            limits,
            chain,
            chosen,
            [],
            call_for_value,
        )
        self._runner = Runner(agent, self.store, self._profile, self._setup, is_new=id is None)

    @property
    def origin(self) -> Json:
        """How the command line can rebuild its agent; empty unless a project made it."""
        return self._profile.origin

    @property
    def model(self) -> Model:
        """The main agent's model. Raises `ConfigError` if it cannot be used."""
        return self._setup.models.main

    async def send(
        self, prompt: str, media: Sequence[Media] = (), *, key: Label | None = None
    ) -> Result[Output]:
        """Give the agent a message, and return when the session is at rest.

        A message whose `key` the session has had starts nothing, and gives the first one's result.
        If it differs from the first, it raises `KeyReused`.
        """
        if not isinstance(prompt, str) or not prompt.strip():
            raise ConfigError(f"The prompt must be some text, not {prompt!r}.")
        token = label_text(key, "key") or _token()
        attached = _attachments(media)
        if not self.cluster:
            self._runner.check_model()
        if self.origin:  # The message replaces the origin, which an open request may still need.
            with suppress(UnknownSession):
                if (history := await self._runner.read()).pending:
                    check_agent(history, self.agent.name, self.id)
        return await self._advance(Send(token, well_formed(prompt), attached), token)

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
        rules = parse_rules(always, False) if isinstance(always, str) else []
        grant = tuple(well_formed(rule.text) for rule in rules)
        if always is not True:
            return await self._settle(request, Answer(_token(), "", "approve", "", edited, grant))
        asked = open_request(await self._runner.read(), request, self.id)
        answer = Answer(_token(), "", "approve", "", edited, always=True)
        if not is_edit(answer, asked.arguments):  # Else the request's rules are for another call.
            if not asked.grant:
                raise InvalidAnswer(
                    f"Request {asked.id} is of a kind that always asks. Approve it once."
                )
            answer = Answer(answer.token, "", "approve", "", edited, asked.grant)
        return await self._settle(asked.id, answer)

    async def deny(self, request: str | None = None, reason: str = "") -> Result[Output]:
        return await self._settle(request, Answer(_token(), "", "deny", _text(reason or "")))

    async def answer(
        self, request: str | None, text: str, *, key: Label | None = None
    ) -> Result[Output]:
        """Answer a question, or supply the result of a call whose outcome is unknown.

        `key` is stored as the answer's token, by which its sender can tell that it counted.
        """
        token = label_text(key, "key") or _token()
        return await self._settle(request, Answer(token, "", "answer", _text(text)))

    async def resume(self) -> Result[Output]:
        """Go on after a crash, a suspend, a provider's failure or a limit that is now raised."""
        return await self._advance(Resume())

    async def cancel(self) -> Result[Output]:
        """Stop the turn, wherever it runs, and any queued messages. The conversation is kept."""
        return await self._advance(Cancel())

    async def suspend(self) -> Result[Output]:
        """Stop running in this process, once the effects in flight end. `resume` goes on."""
        await self._runner.suspend()
        return await self.result()

    def stream(self, action: str | Awaitable[Result[Output]]) -> AsyncGenerator[Event]:
        """Send a message, and yield the whole tree's events until the session is at rest.

        To stream anything else, pass that: `session.stream(session.approve())`. A stored event is
        yielded once it is committed. Leaving the loop early suspends the session.
        """
        begin = partial(self.send, action) if isinstance(action, str) else lambda: action
        return events_of(self._runner, begin)

    async def result(self) -> Result[Output]:
        """How the latest turn stands, without running anything."""
        history = await self._runner.read()
        return self._result(history, history.latest)

    async def pending(self) -> list[Request]:
        return pending_of(await self._runner.read())

    async def state(self) -> Json:
        return (await self._runner.read()).state_values()

    async def events(self, after: int = 0) -> list[Event]:
        await self._runner.check_identity()
        return await self.store.events(self.id, after=after, owner=self._profile.owner)

    async def _settle(self, request_id: str | None, answer: Answer) -> Result[Output]:
        history = await self._runner.read()
        request = open_request(history, request_id, self.id)
        check_fit(request, answer)
        if not self.cluster:
            self._runner.check_model()
        answer = msgspec.structs.replace(answer, request=request.id)
        return await self._advance(answer, history.calls[request.path].root.turn.message.token)

    async def _advance(self, post: Command, token: str = "") -> Result[Output]:
        """Act on a post, and return a turn's result.

        `token` names the turn, if that is not the latest.
        """
        history = await self._runner.advance(post, self.cluster)
        turn = await self._runner.reader.turn(history, token) if token else history.latest
        if token and turn is None:
            return result_while_queued(self.id, history)
        return self._result(history, turn)

    def _result(self, history: History, turn: CallRecord | None) -> Result[Output]:
        output = self.agent.output
        if turn and self.agent.transfers:  # The type is that of the agent that answered.
            output = TransferGraph.of(self.agent).agents.get(turn.agent, self.agent).output
        return result_of(self.id, history, turn, output.load if output else None)


def runner_of(session: Session[Any]) -> Runner:
    """Return a session's `Runner`, for hosts and workers."""
    return session._runner


def _token() -> str:
    return os.urandom(6).hex()


def _attachments(media: Sequence[Media]) -> tuple[Media, ...]:
    return checked_media((media,) if isinstance(media, Media | str | bytes) else media or ())


def _text(value: Any) -> str:
    """Convert what an operator says to the text that is stored.

    A number or a map is spelt as JSON.
    """
    return well_formed(
        value if isinstance(value, str) else as_text(_plain({"": value}, "text")[""])
    )


def _plain(data: Json | None, what: str) -> Json:
    try:
        plain: Json = msgspec.json.decode(msgspec.json.encode(data), type=dict) if data else {}
        if is_too_deep(plain):
            raise RecursionError
    except RecursionError:
        raise ConfigError(f"The {what} may be nested {MAX_DEPTH} deep at most.") from None
    except (TypeError, ValueError, msgspec.MsgspecError) as error:
        raise ConfigError(f"The {what} must be JSON data: {error}.") from None
    return plain
