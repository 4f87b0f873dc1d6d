"""A folder's agents and skills as MCP tools. No tool answers a request: only a person does."""

import asyncio
import shlex
from collections.abc import Awaitable
from typing import Any

from retinue import __version__
from retinue.errors import RetinueError, UnknownSession, needs
from retinue.events import CallStarted, Request
from retinue.messages import Json, as_text
from retinue.project import Project
from retinue.runtime.names import choices, legal_name
from retinue.server.site import Site
from retinue.session.result import Result
from retinue.session.session import Session
from retinue.session.store import Store

with needs("mcp"):
    from mcp import types
    from mcp.server.lowlevel import Server
    from mcp.server.stdio import stdio_server

OWNER = "mcp"
STATELESS = "2026-07-28"
"""The protocol version from which a server cannot call back, and instead returns its question."""
PARAMETERS = {
    "type": "object",
    "properties": {
        "prompt": {"type": "string", "description": "The task, with every fact that it needs."},
        "session": {"type": "string", "description": "An earlier call's, to go on with that."},
    },
    "required": ["prompt"],
}


class McpService:
    """An MCP server that offers each of a project's agents and skills as a tool."""

    def __init__(self, project: Project, store: Store, model: str | None = None) -> None:
        self._project = project
        self._store = store
        self._model = model
        self._site = Site(project, store)
        team = project.team
        files = [*team.skill_files.values(), *team.agent_files.values()]
        described = {
            file.name: file.description or ""
            for file in files
            if file.scope == "project" and not (file.error or file.flag("disable-model-invocation"))
        }
        described |= {e.name: e.description for e in team.tasks if e.name not in team.agent_files}
        self._tools = {legal_name(name): (name, text) for name, text in described.items()}
        self.server: Server[Any] = Server(
            "retinue", version=__version__, on_list_tools=self._list, on_call_tool=self._call
        )

    async def over_stdio(self) -> None:
        async with stdio_server() as (reading, writing):
            await self.server.run(reading, writing, self.server.create_initialization_options())

    async def _list(self, context: Any, params: Any) -> types.ListToolsResult:
        return types.ListToolsResult(
            tools=[
                types.Tool(name=name, description=text or name, input_schema=PARAMETERS)
                for name, (_, text) in self._tools.items()
            ]
        )

    async def _call(self, context: Any, params: types.CallToolRequestParams) -> Any:
        arguments = params.arguments or {}
        if params.name not in self._tools:
            return _told(
                f"There is no tool {params.name}. {choices(params.name, self._tools)}", True
            )
        request, _, waiting = (params.request_state or "").partition(" ")
        try:
            earlier = waiting or str(arguments.get("session") or "")
            if earlier and not self._site.has(await self._store.info(earlier, owner=OWNER)):
                raise UnknownSession(f"There is no session {earlier} here.")
            session = self._project.session(
                agent=self._tools[params.name][0],
                model=self._model,
                id=earlier or None,
                store=self._store,
                owner=OWNER,
            )
            if waiting and (reply := (params.input_responses or {}).get(request)):
                result = await _watched(context, session, _settle(session, request, reply))
                asks = getattr(reply, "action", "cancel") != "cancel"
            else:
                result = await _watched(context, session, session.send(arguments.get("prompt", "")))
                asks = True
            while result.pending and asks and _shows_forms(context.session.client_capabilities):
                first = result.pending[0]
                if context.protocol_version >= STATELESS:
                    form = types.ElicitRequest(params=types.ElicitRequestFormParams(**_form(first)))
                    state = f"{first.id} {session.id}"
                    return types.InputRequiredResult(
                        input_requests={first.id: form}, request_state=state
                    )
                reply = await context.session.elicit_form(
                    **_form(first), related_request_id=context.request_id
                )
                result = await _watched(context, session, _settle(session, first.id, reply))
                asks = reply.action != "cancel"
        except RetinueError as error:
            return _told(str(error), True)
        return self._report(result)

    def _report(self, result: Result[Any]) -> types.CallToolResult:
        data = result.to_json()
        lines = [as_text(data["output"] or ""), result.error]
        for request in result.pending:
            verb = "answer" if request.kind == "question" else "approve"
            command = shlex.join(
                ["retinue", verb, result.session, request.id, "--store", self._store.location]
            )
            lines.append(f"Paused. {_form(request)['message']}\nThe user can go on with: {command}")
        told = _told("\n".join(filter(None, lines)), result.status not in ("done", "paused"))
        told.content.append(types.TextContent(text=f"session: {result.session}"))
        told.structured_content = {
            key: data[key] for key in ("session", "status", "output", "pending")
        }
        return told


def _shows_forms(capabilities: types.ClientCapabilities | None) -> bool:
    """Whether a client can show forms. Naming no mode of elicitation means forms."""
    modes = capabilities.elicitation if capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)


def _told(text: str, failed: bool) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=failed)


def _form(request: Request) -> Json:
    """Build the form that puts a request to the client's user.

    An approval has a field to tick, so a client that accepts every form approves nothing.
    """
    call = f"{request.tool} {as_text(request.arguments)}"
    message, field = {
        "question": (request.message, {"answer": {"type": "string"}}),
        "approval": (f"{request.agent} wants to call {call}\n{request.message}", _TICK),
        "unknown-outcome": (f"It is not known whether {call} took effect. Run it again?", _TICK),
    }[request.kind]
    schema = {"type": "object", "properties": field, "required": list(field)}
    return {"message": message.strip(), "requested_schema": schema}


_TICK: Json = {"approve": {"type": "boolean", "default": False}}


def _settle(session: Session[Any], request: str, reply: Any) -> Awaitable[Result[Any]]:
    content = (reply.content or {}) if reply.action == "accept" else {}
    if reply.action == "cancel":
        return session.result()
    if "answer" in content:
        return session.answer(request, str(content["answer"]))
    return session.approve(request) if content.get("approve") is True else session.deny(request)


async def _watched(
    context: Any, session: Session[Any], action: Awaitable[Result[Any]]
) -> Result[Any]:
    """Run an action, and report each call as progress. If the client cancels, so is the turn."""
    work = asyncio.ensure_future(action)

    async def report() -> None:
        async for event in session.stream(work):
            if isinstance(event, CallStarted):
                await context.session.report_progress(event.seq, None, event.tool)

    watching = asyncio.create_task(report())
    try:
        await asyncio.shield(watching)
    except asyncio.CancelledError:
        _cancelling.add(task := asyncio.create_task(session.cancel()))
        task.add_done_callback(_cancelling.discard)
        raise
    return work.result()


_cancelling: set[asyncio.Task[Any]] = set()
