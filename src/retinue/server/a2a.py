"""The main agent over A2A. A context is a session, and a task is one of its turns."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from hashlib import sha256
from typing import Any

from retinue import __version__
from retinue.errors import RetinueError, UnknownSession, needs
from retinue.events import Answered
from retinue.journal import UNFINISHED
from retinue.messages import as_text
from retinue.project.listing import latest_sessions
from retinue.protocols.a2a import State, text_of
from retinue.runtime.history import History
from retinue.runtime.history.reader import Reader
from retinue.server.site import Site
from retinue.session.pages import read_page
from retinue.session.result import result_of
from retinue.session.session import Session

with needs("a2a"):
    from a2a import types
    from a2a.server.request_handlers import RequestHandler
    from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
    from a2a.utils import errors
    from starlette.routing import Route


OWNER = "a2a"
_WORKING, _ASKING = State.TASK_STATE_WORKING, State.TASK_STATE_INPUT_REQUIRED
_AT_OPERATOR = State.TASK_STATE_AUTH_REQUIRED
_ENDED = {
    "done": State.TASK_STATE_COMPLETED,
    "cancelled": State.TASK_STATE_CANCELED,
    "failed": State.TASK_STATE_FAILED,
    "limited": State.TASK_STATE_FAILED,
}


def a2a_routes(site: Site, url: str) -> list[Route]:
    """Return the A2A routes, which have no guard of their own.

    `url` is where clients reach the server.
    """
    agent = site.new().agent
    handler = _Handler(site, agent.name)
    card = types.AgentCard(
        name=agent.name,
        description=agent.description,
        version=__version__,
        supported_interfaces=[
            types.AgentInterface(
                url=f"{url}/a2a", protocol_binding="JSONRPC", protocol_version=version
            )
            for version in ("1.0", "0.3")
        ],
        capabilities=types.AgentCapabilities(streaming=True),
        security_schemes={
            "token": types.SecurityScheme(
                http_auth_security_scheme=types.HTTPAuthSecurityScheme(scheme="bearer")
            )
        },
        security_requirements=[types.SecurityRequirement(schemes={"token": types.StringList()})],
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[
            types.AgentSkill(
                id=agent.name, name=agent.name, description=agent.description, tags=["agent"]
            )
        ],
    )
    return [
        *create_agent_card_routes(card),
        *create_jsonrpc_routes(handler, "/a2a", enable_v0_3_compat=True),
    ]


class _Handler(RequestHandler):
    """Answers A2A requests from a site's sessions."""

    def __init__(self, site: Site, agent: str) -> None:
        self._site = site
        self._store = site.host.store
        self._agent = agent

    async def on_message_send(self, params: Any, context: Any) -> Any:
        task_id, work = await self._receive(params.message)
        if work and not params.configuration.return_immediately:
            await asyncio.wait([work])
        return await self._task(task_id)

    async def on_message_send_stream(self, params: Any, context: Any) -> AsyncGenerator[Any]:
        task_id, _ = await self._receive(params.message)
        async for update in self._updates(task_id, (_WORKING,)):
            yield update

    async def on_subscribe_to_task(self, params: Any, context: Any) -> AsyncGenerator[Any]:
        if (await self._task(params.id)).status.state in _ENDED.values():
            raise errors.UnsupportedOperationError("The task has ended.")
        async for update in self._updates(params.id, (_WORKING, _AT_OPERATOR)):
            yield update

    async def on_get_task(self, params: Any, context: Any) -> Any:
        return await self._task(params.id)

    async def on_cancel_task(self, params: Any, context: Any) -> Any:
        task = await self._task(params.id)
        if task.status.state in _ENDED.values():
            raise errors.TaskNotCancelableError
        await self._open(task.context_id).cancel()
        return await self._task(params.id)

    async def on_list_tasks(self, params: Any, context: Any) -> Any:
        """The latest task of each of the latest contexts. A page's token is its offset."""
        size = params.page_size if params.HasField("page_size") else 50
        if not (1 <= size <= 100 and re.fullmatch("[0-9]{0,9}", params.page_token)):
            raise errors.InvalidParamsError("A page has 1 to 100 tasks, and a token of ours.")
        contexts = [
            info.id
            for info in await latest_sessions(self._store, self._site.has, owner=OWNER)
            if info.agent == self._agent
            and params.context_id in ("", info.id)
            and (not params.status or (await self._latest(info.id)).status.state == params.status)
        ]
        start = int(params.page_token or 0)
        tasks = [await self._latest(session) for session in contexts[start : start + size]]
        for task in () if params.include_artifacts else tasks:
            task.ClearField("artifacts")
        following = str(start + size) if start + size < len(contexts) else ""
        return types.ListTasksResponse(
            tasks=tasks, next_page_token=following, page_size=size, total_size=len(contexts)
        )

    async def _no_push(self, params: Any, context: Any) -> Any:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push

    async def on_get_extended_agent_card(self, params: Any, context: Any) -> Any:
        raise errors.ExtendedAgentCardNotConfiguredError

    def _open(self, session: str) -> Session[Any]:
        return self._site.new(session, OWNER)

    async def _receive(self, message: Any) -> tuple[str, asyncio.Future[Any] | None]:
        """Start what the message asks, unless it came before, and return once that is stored."""
        if not (text := text_of(message.parts)).strip():
            raise errors.InvalidParamsError("The message has no text.")
        key = sha256(f"{self._agent} {message.message_id}".encode()).hexdigest()[:16]
        if not message.message_id:
            raise errors.InvalidParamsError("The message has no id.")
        if message.task_id:
            task = await self._task(message.task_id)
            task_id = message.task_id
            if message.context_id not in ("", task.context_id):
                raise errors.InvalidParamsError("The task is in another context.")
            number = _turn_of(task_id)
            page = await read_page(self._reader(task.context_id), number + 1, 1)
            if any(isinstance(e, Answered) and e.answer.token == key for e in page.events):
                return task_id, None
            if task.status.state in _ENDED.values():
                raise errors.UnsupportedOperationError("The task has ended.")
            if task.status.state != _ASKING:  # Nothing that a remote agent says is an approval.
                return task_id, None
            session = self._open(task.context_id)
            request = task.status.message.message_id
            action = session.answer(request, text, key=key)
        else:
            session = self._open(message.context_id or key)
            history = History()
            with suppress(UnknownSession):
                if not self._site.has(await self._store.info(session.id)):
                    raise errors.InvalidParamsError("That context cannot take a new task now.")
            with suppress(errors.TaskNotFoundError):
                history = await self._history(session.id)
            if earlier := await self._reader(session.id).find_turn(history, key):
                return _task_id(session.id, earlier.number), None
            is_queued = await self._is_queued(session.id)
            if is_queued and not message.context_id:  # The context is named after this message.
                return _task_id(session.id, 1), None
            if history.open_turns or is_queued or "~" in session.id:
                raise errors.InvalidParamsError("That context cannot take a new task now.")
            task_id = _task_id(session.id, history.turn_count + 1)
            action = session.send(text, key=key)
        try:
            return task_id, await self._site.host.start(session, action)
        except RetinueError as error:
            why = type(error).__name__
            raise errors.InvalidParamsError(f"The message was not taken ({why}).") from None

    async def _updates(self, task_id: str, going: tuple[int, ...]) -> AsyncIterator[Any]:
        history = History()
        yield (task := await self._task(task_id, history))
        ids = {"task_id": task.id, "context_id": task.context_id}
        if task.status.state not in going:
            return
        feed = self._site.host.events(task.context_id, after=history.length, owner=OWNER)
        async with aclosing(feed):
            async for event in feed:
                if event.seq <= history.length:
                    continue
                before = task
                task = await self._task(task_id, history)
                for artifact in task.artifacts:
                    yield types.TaskArtifactUpdateEvent(**ids, artifact=artifact, last_chunk=True)
                if task.status != before.status:
                    yield types.TaskStatusUpdateEvent(**ids, status=task.status)
                if task.status.state not in going:
                    return

    def _reader(self, session: str) -> Reader:
        return self._store.reader(session, OWNER)

    async def _history(self, session: str, history: History | None = None) -> History:
        history = history or History()
        with suppress(UnknownSession):
            if not (history.length or self._site.has(await self._store.info(session))):
                raise errors.TaskNotFoundError
            if history.length:
                await self._reader(session).catch_up(history)
            else:
                vars(history).update(vars(await self._reader(session).open()))
        if not history.turn or history.turn.tool != self._agent:
            raise errors.TaskNotFoundError
        return history

    async def _is_queued(self, session: str) -> bool:
        """Whether a session has unfinished work on a pool.

        There a message can be stored before any worker has begun its turn.
        """
        with suppress(UnknownSession):
            info = await self._store.info(session, owner=OWNER)
            waits = bool(self._site.project.cluster) and info.status in UNFINISHED
            return waits and self._site.has(info)
        return False

    async def _latest(self, session: str) -> Any:
        history = History()
        with suppress(errors.TaskNotFoundError):
            await self._history(session, history)
        return await self._task(_task_id(session, history.turn_count or 1), history)

    async def _task(self, task_id: str, history: History | None = None) -> Any:
        session = task_id.partition("~")[0]
        is_queued = await self._is_queued(session)
        history = history or History()
        try:
            await self._history(session, history)
        except errors.TaskNotFoundError:
            if history.turn or not is_queued:
                raise
        if (turn := await self._reader(session).turn(history, _turn_of(task_id))) is None:
            is_next = task_id == _task_id(session, history.turn_count + 1)
            if not (is_queued and is_next and not history.open_turns):
                raise errors.TaskNotFoundError
            return types.Task(id=task_id, context_id=session, status={"state": _WORKING})
        result = result_of(session, history, turn)
        task = types.Task(id=task_id, context_id=session)
        pending = history.pending_in(turn)
        questions = [request for request in pending if request.kind == "question"]
        if turn.outcome:
            state = _ENDED[turn.status]
            said = result.error
            message_id = "end"
            if turn.status == "done":
                task.artifacts.add(
                    artifact_id="answer", parts=[types.Part(text=as_text(result.output or ""))]
                )
        elif questions:
            state = _ASKING
            said = questions[0].message
            message_id = questions[0].id
        elif pending:
            state = _AT_OPERATOR
            message_id = pending[0].id
            said = f"It waits for its operator: retinue approve {session} {message_id}"
        else:
            state = _WORKING
            said = ""
            message_id = ""
        task.status.state = state
        if said:
            message = types.Message(
                message_id=message_id, role=types.Role.ROLE_AGENT, parts=[types.Part(text=said)]
            )
            task.status.message.CopyFrom(message)
        return task


def _turn_of(task_id: str) -> int:
    """The number of a task's turn, or 0 if its id has none that could be."""
    number = task_id.partition("~")[2] or "1"
    return int(number) if re.fullmatch("[1-9][0-9]{0,8}", number) else 0


def _task_id(session: str, turn: int) -> str:
    return session if turn <= 1 else f"{session}~{turn}"
