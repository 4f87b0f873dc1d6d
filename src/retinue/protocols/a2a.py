"""A remote A2A agent. Its task's id is in the journal, so recovery reattaches to that task."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from hashlib import sha256
from typing import Any

from retinue.delegation.flows import Flow
from retinue.errors import ConfigError, ToolError, needs
from retinue.events import Outcome, TextDelta
from retinue.messages import Json, as_text
from retinue.protocols.variables import checked_headers
from retinue.runtime.context import Context
from retinue.runtime.frame import frame_of
from retinue.runtime.functions import FunctionTool

with needs("a2a"):
    import httpx
    from a2a import types
    from a2a.client import A2ACardResolver, A2AClientError, Client, ClientConfig, create_client
    from a2a.utils.errors import A2AError
    from google.protobuf.json_format import MessageToDict

log = logging.getLogger("retinue")

CARD = "/.well-known/agent-card.json"
BINDINGS = ["JSONRPC", "HTTP+JSON"]
POLL, PATIENCE, LONGEST = 0.25, 120, 7 * 86_400
"""Seconds: between looks at a task, for a server to come back, and for a task to end."""
State = types.TaskState
_AT_OPERATOR = State.TASK_STATE_AUTH_REQUIRED
_ENDS: dict[int, Any] = {
    State.TASK_STATE_COMPLETED: "done",
    State.TASK_STATE_FAILED: "failed",
    State.TASK_STATE_REJECTED: "failed",
    State.TASK_STATE_CANCELED: "cancelled",
}


class _Unreachable(ToolError):
    """Raised when a remote agent's card cannot be read."""


class RemoteAgent(Flow[str]):
    """An agent on an A2A server.

    Use it as a tool, or in `Tasks`. `url` is its card's, or its server's.
    """

    def __init__(
        self,
        name: str,
        url: str,
        *,
        description: str = "",
        headers: Mapping[str, str] | None = None,
    ) -> None:
        try:
            card = httpx.URL(url.strip())
        except httpx.InvalidURL:
            raise ConfigError(f"The URL of the remote agent {name} cannot be read.") from None
        path = card.path if card.path.endswith(".json") else card.path.rstrip("/") + CARD
        self._card_url = card.copy_with(path=path)
        self._headers = checked_headers(headers or {})
        self._send_tool = FunctionTool(self._send, name="a2a_send")
        self._follow_tool = FunctionTool(
            self._follow, name="a2a_follow", read_only=True, timeout=LONGEST
        )
        self._send_tool.relayed = self._follow_tool.relayed = True

        async def run(ctx: Context, context: str) -> Any:
            """A remote agent.

            Args:
                context: The task, with every fact that it needs.
            """
            return await self._see_through(ctx, context)

        super().__init__(run, name, description=description or f"Hand a task to {name}.")

    async def _see_through(self, ctx: Context, text: str) -> Outcome:
        task: Json = {}
        try:
            sent = await ctx.call(self._send_tool, text=text)
            if not isinstance(sent, dict):  # It answered at once, with no task.
                return Outcome(sent)
            task = sent
            answered = None
            while "question" in (
                stands := await ctx.call(self._follow_tool, **task, answered=answered)
            ):
                if (answer := await ctx.ask(stands["question"])) is None:
                    await self._cancel(task["task"])
                    return Outcome(status="cancelled", note="The user declined its question.")
                await ctx.call(self._send_tool, text=answer, **task)
                answered = stands["id"]
        except asyncio.CancelledError:
            if task and frame_of(ctx).record.outcome:  # A cancel, not a pause.
                await self._cancel(task["task"])
            raise
        note = "" if stands["status"] == "done" else f"The remote task ended as {stands['status']}."
        return Outcome(stands["text"], stands["status"], note)

    @asynccontextmanager
    async def _client(self, *, streaming: bool) -> AsyncIterator[tuple[Client, bool]]:
        """Open a client from the agent's card, and give it with whether the server can stream."""
        url = self._card_url
        async with httpx.AsyncClient(
            headers=self._headers, timeout=httpx.Timeout(30, read=300)
        ) as http:
            origin = str(url.copy_with(raw_path=b"/"))
            try:
                card = await A2ACardResolver(http, origin, url.raw_path.decode()).get_agent_card()
            except A2AClientError as error:  # Its text holds the URL, which may hold a key.
                status = getattr(error, "status_code", None)
                why = f"HTTP {status}" if status else type(error.__cause__).__name__
                raise _Unreachable(
                    f"Its card could not be read from {url.host} ({why}). Check its URL and `auth`."
                ) from None
            usable = (one for one in card.supported_interfaces if one.protocol_binding in BINDINGS)
            for target in (httpx.URL(interface.url) for interface in usable):
                if self._headers and (target.scheme, target.host) != (url.scheme, url.host):
                    raise ToolError(
                        f"Its card points at {target.host}, which your headers are not for."
                    )
            config = ClientConfig(
                streaming, not streaming, http, supported_protocol_bindings=BINDINGS
            )
            yield await create_client(card, config), card.capabilities.streaming

    async def _send(self, ctx: Context, text: str, task: str = "", conversation: str = "") -> Any:
        message = types.Message(
            message_id=sha256(
                f"{frame_of(ctx).run.setup.store}{ctx.idempotency_key}".encode()
            ).hexdigest()[:32],
            role=types.Role.ROLE_USER,
            task_id=task,
            context_id=conversation,
            parts=[types.Part(text=text)],
        )
        async with self._client(streaming=False) as (client, _):
            (reply,) = [
                one async for one in client.send_message(types.SendMessageRequest(message=message))
            ]
        if reply.HasField("message"):
            return text_of(reply.message.parts)
        return {"task": reply.task.id, "conversation": reply.task.context_id}

    async def _follow(
        self, ctx: Context, task: str, conversation: str, answered: str | None
    ) -> Json:
        """Follow a task until it ends, or has a question other than the one that was `answered`."""
        last_heard = time.monotonic()
        told = None
        while True:
            try:
                async with self._client(streaming=True) as (client, streams):
                    while True:
                        found = await client.get_task(types.GetTaskRequest(id=task))
                        last_heard = time.monotonic()
                        if (stands := _standing(found)) and stands.get("id", "") != answered:
                            return stands
                        if found.status.state == _AT_OPERATOR and found.status != told:
                            told = found.status
                            log.warning(f"Waiting for {self.name}. {text_of(told.message.parts)}")
                        if streams and not stands:
                            await _relay(ctx, client, task)
                            last_heard = time.monotonic()
                        await asyncio.sleep(POLL / 10 if streams and not stands else POLL)
            except _Unreachable, A2AClientError, httpx.TransportError:
                if time.monotonic() - last_heard > PATIENCE:
                    raise
                await asyncio.sleep(POLL * 4)

    async def _cancel(self, task: str) -> None:
        with suppress(ToolError, A2AError, httpx.HTTPError, TimeoutError):
            async with asyncio.timeout(1.5), self._client(streaming=False) as (client, _):
                await client.cancel_task(types.CancelTaskRequest(id=task))


async def _relay(ctx: Context, client: Client, task: str) -> None:
    """Pass on what it writes, as the remote agent's own deltas, until it stops."""
    with suppress(A2AError):  # It may just have ended.
        async for event in client.subscribe(types.SubscribeToTaskRequest(id=task)):
            if text := text_of(event.artifact_update.artifact.parts):
                for listener in frame_of(ctx).run.setup.listeners:
                    caller = ctx.path.rpartition("/")[0]
                    listener(TextDelta(text, ctx.path, path=caller, time=time.time()))
            states = (event.task.status.state, event.status_update.status.state)
            if any(state in _ENDS or state == State.TASK_STATE_INPUT_REQUIRED for state in states):
                return
            if event.status_update.status.state == _AT_OPERATOR:
                break
    await asyncio.sleep(POLL)


def _standing(task: types.Task) -> Json | None:
    status = task.status
    said = text_of(status.message.parts)
    if status.state == State.TASK_STATE_INPUT_REQUIRED:
        return {
            "question": said or "It needs more input.",
            "id": status.message.message_id or status.timestamp.ToJsonString(),
        }
    if status.state not in _ENDS:
        return None
    made = "\n\n".join(text_of(artifact.parts) for artifact in task.artifacts)
    if status.state != State.TASK_STATE_COMPLETED:  # Its message says what went wrong.
        made = f"{made}\n\n{said}".strip()
    return {"status": _ENDS[status.state], "text": made or said}


def text_of(parts: Any) -> str:
    return "".join(map(_part_text, parts))


def _part_text(part: types.Part) -> str:
    if part.HasField("data"):
        return as_text(MessageToDict(part.data))
    try:
        return part.text or part.url or part.raw.decode()
    except UnicodeDecodeError:
        return f"[{part.filename or 'Data'}: {part.media_type}]"
