"""One MCP server. All live on a loop of their own, which outlasts any session's."""

import asyncio
import atexit
import math
import os
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from msgspec import Struct

from retinue.errors import ToolError, needs
from retinue.messages import Json, as_text

with needs("mcp"):
    import httpx2
    from mcp import (
        Client,
        ConnectionClosedError,
        MCPError,
        SessionNotFoundError,
        StdioServerParameters,
        types,
    )
    from mcp.client.sse import sse_client
    from mcp.client.stdio import stdio_client
    from mcp.client.streamable_http import streamable_http_client


class Address(Struct):
    """An entry of `mcpServers`."""

    type: str = ""
    command: str = ""
    args: list[str | int] = []
    env: dict[str, str | int | bool] = {}
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = {}
    timeout: float | None = None
    """The timeout of a call, in milliseconds."""
    disabled: bool = False


@dataclass(eq=False)
class Question:
    """What an older server asked in the middle of a call, which stays open until it is answered."""

    params: Any
    answer: asyncio.Future[types.ElicitResult]


@dataclass(eq=False)
class _Call:
    """A tool call in progress on a server, with any question that it has asked."""

    events: asyncio.Queue[Any] = field(default_factory=asyncio.Queue)
    task: asyncio.Task[Any] | None = None
    question: Question | None = None


_connections: set[Connection] = set()


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="retinue-mcp", daemon=True).start()
    atexit.register(_close_all)
    return loop


def submit[T](work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop())


def _close_all() -> None:
    for closing in [submit(connection.close()) for connection in list(_connections)]:
        with suppress(Exception):
            closing.result(6)


def reason_of(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, httpx2.HTTPStatusError):  # Its text holds the URL, which may hold a key.
        return f"HTTP {error.response.status_code}"
    return str(error) or type(error).__name__


async def _all_tools(client: Client) -> list[types.Tool]:
    """List all of a server's tools.

    Each new client needs this, to learn which arguments the server wants in headers.
    """
    tools: list[types.Tool] = []
    cursor = None
    more = bool(client.server_capabilities.tools)
    while more:
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        more = bool(cursor := page.next_cursor)
    return tools


class Connection:
    """A connection to one MCP server. Every method runs on the servers' loop."""

    def __init__(self, address: Address, start_timeout: float) -> None:
        self._address = address
        self._start_timeout = start_timeout
        self._ready: asyncio.Future[Client] | None = None
        self._holder: asyncio.Task[None] | None = None
        self._stop = asyncio.Event()
        self._calls: dict[str, _Call] = {}
        self._tools: list[types.Tool] = []

    async def client(self) -> Client:
        """Return the client, starting the server if that is not running."""
        if self._ready is None or self._holder is None or self._holder.done():
            self._ready = asyncio.get_running_loop().create_future()
            self._stop = asyncio.Event()
            self._holder = asyncio.create_task(self._hold(self._ready, self._stop))
            _connections.add(self)
        return self._ready.result() if self._ready.done() else await asyncio.shield(self._ready)

    async def close(self) -> None:
        holder = self._holder
        self._holder = None
        _connections.discard(self)
        self._stop.set()
        if holder:
            if self._ready and not self._ready.done():
                holder.cancel()
            await asyncio.wait([holder])

    async def listing(self) -> tuple[list[types.Tool], bool]:
        """Its tools, and whether it has resources."""
        client = await self.client()
        return self._tools, bool(client.server_capabilities.resources)

    async def use[T](self, work: Callable[[Client], Awaitable[T]], *, again: bool = True) -> T:
        client = await self.client()
        try:
            return await work(client)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            if self._ready and self._ready.done() and self._ready.result() is client:
                await self.close()
            if again and isinstance(error, SessionNotFoundError):  # Expired, so nothing was run.
                return await self.use(work, again=False)
            raise ConnectionError from None
        except MCPError as error:
            raise ToolError(reason_of(error)) from None

    async def call(self, key: str, name: str, arguments: Json, more: Json) -> Any:
        """Call a tool, and return its result or a `Question` from the middle of it.

        `key` names the call.
        """
        call = self._calls[key] = _Call()

        async def work(client: Client) -> Any:
            return await client.session.call_tool(
                name, arguments, allow_input_required=True, **more
            )

        call.task = asyncio.create_task(self.use(work))
        call.task.add_done_callback(call.events.put_nowait)
        return await self._next(key, call)

    def is_waiting(self, key: str) -> bool:
        call = self._calls.get(key)
        return bool(call and call.question and call.task and not call.task.done())

    async def answer(self, key: str, answer: Json) -> Any:
        call = self._calls[key]
        assert call.question
        call.question.answer.set_result(types.ElicitResult(**answer))
        call.question = None
        return await self._next(key, call)

    async def drop(self, key: str) -> None:
        if (call := self._calls.pop(key, None)) and call.task:
            if call.question:
                call.question.answer.set_result(types.ElicitResult(action="cancel"))
            call.task.cancel()

    async def _next(self, key: str, call: _Call) -> Any:
        try:
            event = await call.events.get()
        except asyncio.CancelledError:
            await self.drop(key)
            raise
        if isinstance(event, Question):
            return event
        del self._calls[key]
        return event.result()

    async def _elicit(self, context: Any, params: Any) -> types.ElicitResult:
        """Pass a server's question to a call, and wait for the answer.

        The protocol does not say which call asks, so it goes to the latest that is running.
        """
        call = next((call for call in reversed(self._calls.values()) if not call.question), None)
        if call is None:
            return types.ElicitResult(action="decline")
        question = call.question = Question(params, asyncio.get_running_loop().create_future())
        call.events.put_nowait(question)
        return await question.answer

    async def _hold(self, ready: asyncio.Future[Client], stop: asyncio.Event) -> None:
        """Keep a client open until `stop` is set.

        The SDK's client must be entered and left by one task.
        """
        try:
            async with (
                asyncio.timeout(self._start_timeout) as starting,
                # Validation may send a request after a call, and `use` would then repeat both.
                Client(
                    self._transport(),
                    elicitation_callback=self._elicit,
                    validate_tool_results=False,
                ) as client,
            ):
                self._tools = await _all_tools(client)
                starting.reschedule(None)
                ready.set_result(client)
                await stop.wait()
        except BaseException as error:
            if not ready.done():
                slow = isinstance(error, TimeoutError)
                why = f"no answer in {self._start_timeout:g} s" if slow else reason_of(error)
                ready.set_exception(ToolError(f"it did not start ({why})"))

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        address = self._address
        async with AsyncExitStack() as stack:
            transport: Any
            if address.command:
                debug = os.environ.get("RETINUE_DEBUG")
                errors = sys.stderr if debug else stack.enter_context(open(os.devnull, "w"))  # noqa: SIM115
                program = StdioServerParameters(
                    command=address.command,
                    args=[as_text(word) for word in address.args],
                    env={name: as_text(value) for name, value in address.env.items()},
                    cwd=address.cwd,
                )
                transport = stdio_client(program, errors)
            elif address.type == "sse":
                transport = sse_client(address.url, address.headers, sse_read_timeout=math.inf)
            else:
                http = httpx2.AsyncClient(
                    headers=address.headers, timeout=httpx2.Timeout(30, read=None)
                )
                transport = streamable_http_client(
                    address.url, http_client=await stack.enter_async_context(http)
                )
            yield await stack.enter_async_context(transport)
