"""MCP servers' tools, as ours."""

import asyncio
import base64
import logging
from collections.abc import Awaitable, Coroutine, Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec

from retinue.errors import ConfigError, ToolError, needs
from retinue.events import Answer, Outcome
from retinue.messages import Json, Media, as_text, json_object, well_formed
from retinue.permissions.governed import DeclaresAccess
from retinue.permissions.rules import Access
from retinue.protocols.mcp_connection import Address, Connection, Question, reason_of, submit
from retinue.protocols.variables import checked_headers
from retinue.runtime.calls import make_call
from retinue.runtime.context import Context
from retinue.runtime.conversation import Conversation
from retinue.runtime.extension import Tool, Toolset
from retinue.runtime.frame import frame_of
from retinue.runtime.functions import FunctionTool
from retinue.runtime.shapes.schema import Shape, with_whole_numbers
from retinue.search.found import FOUND
from retinue.search.index import Document, Index

with needs("mcp"):
    from mcp import Client, types

log = logging.getLogger("retinue")

BUDGET = 30_000
"""Characters of declarations, past which an agent finds these tools by search."""
MOST_PAGES = 100
ANSWERS = "retinue/answers"
_COMBINED = ("allOf", "anyOf", "oneOf")
_NOT_AT_TOP = (*_COMBINED, "not", "enum", "const")
_SHOWN = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


class Mcp(Toolset):
    """The tools of MCP servers, given as in `.mcp.json`. Put it in an agent's `tools`.

    The servers start at once, side by side, and end with the process or at `close`. Making the
    first agent that has them waits for that. One that does not start is left out, with a warning.
    """

    def __init__(
        self, servers: Mapping[str, Mapping[str, Any]], *, start_timeout: float = 30
    ) -> None:
        self._servers: dict[str, tuple[Connection, Address]] = {}
        for name, entry in servers.items():
            if not (address := address_of(name, entry)).disabled:
                self._servers[name] = Connection(address, start_timeout), address
        self._listings = {
            name: submit(server.listing()) for name, (server, _) in self._servers.items()
        }

    def tools(self) -> Sequence[Tool]:
        return self._tools

    def close(self) -> None:
        for closing in [submit(server.close()) for server, _ in self._servers.values()]:
            closing.result()

    @cached_property
    def _tools(self) -> list[Tool]:
        tools: dict[str, Tool] = {}
        for name, (server, address) in self._servers.items():
            try:
                listed, has_resources = self._listings[name].result()
            except Exception as error:
                log.warning(f"The MCP server {name} is left out: {reason_of(error)}.")
                continue
            own: list[Tool] = [_McpTool(name, server, address, one) for one in listed]
            if has_resources:
                own.insert(0, _Resources(name, server))
            tools |= {tool.name: tool for tool in own}
        if (
            sum(len(tool.description) + len(as_text(tool.parameters)) for tool in tools.values())
            > BUDGET
        ):
            for tool in tools.values():
                tool.requires = frozenset([FOUND.at(tool.name)])
                tool.companion = _SEARCH
        return list(tools.values())


def address_of(name: str, entry: Any) -> Address:
    try:
        address = msgspec.convert(entry, Address, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"The MCP server {name} cannot be read: {error}.") from None
    if not (address.command or address.url or address.disabled):
        raise ConfigError(f"The MCP server {name} needs a `command` or a `url`.")
    address.headers = checked_headers(address.headers)
    return address


class _Search(Toolset):
    """The toolset with `search_tools`, which comes with MCP tools that must be found first."""

    def tools(self) -> Sequence[Tool]:
        return [FunctionTool(search_tools, read_only=True)]


async def search_tools(ctx: Context, query: str) -> str:
    """Find more tools, of which there are many. Those that are found become yours to call."""
    hidden = {
        name: tool for name, tool in Conversation(ctx).tools.items() if tool.companion is _SEARCH
    }
    found = Index(Document(name, t.description, "", "") for name, t in hidden.items()).search(
        query, 5
    )
    for name in found:
        FOUND.set(ctx, ctx.path, name)
    return f"You now have: {', '.join(found)}" if found else "No tool matches."


_SEARCH = _Search()


class _Schema(Shape):
    """A shape that is given as JSON Schema, and whose values stay JSON."""

    def __init__(self, schema: Json) -> None:
        self.schema = {"type": "object", "properties": {}} | schema

    @cached_property
    def _validator(self) -> Any:
        from jsonschema import validators
        from referencing import Registry

        # With an empty registry, a reference to a URL is never fetched.
        return validators.validator_for(self.schema)(self.schema, registry=Registry())

    def load(self, value: Any) -> Any:
        if problems := [
            f"{e.json_path}: {e.message[:200]}" for e in self._validator.iter_errors(value)
        ]:
            raise ToolError("; ".join(problems[:20]))
        return value

    def dump(self, value: Any) -> Any:
        return value

    def essence(self, written: Json) -> Any:
        fields = self.schema["properties"].items()
        defaults = {name: one.get("default", ...) for name, one in fields if isinstance(one, dict)}
        given = {name: one for name, one in written.items() if defaults.get(name, ...) != one}
        return with_whole_numbers(given)


def _on_its_loop(work: Coroutine[Any, Any, Any]) -> Awaitable[Any]:
    return asyncio.wrap_future(submit(work))


class _McpTool(DeclaresAccess):
    """One tool of an MCP server.

    It is a flow, since the server may ask questions. Each exchange with the server is an effect
    below.
    """

    kind = "flow"
    changes = True

    def __init__(self, server: str, connection: Connection, address: Address, tool: Any) -> None:
        self.name = f"mcp__{server}__{tool.name}"
        self.description = (tool.description or "")[:2048]
        self._shape = _Schema(tool.input_schema)
        self._connection = connection
        self._exchange = _Exchange(self.name, tool.name, connection, address)

    @property
    def shape(self) -> Shape:
        return self._shape

    @cached_property
    def parameters(self) -> Json:
        """The schema for a model, with any union at the top merged into one object.

        Providers refuse a whole request for such a union. Validation still sees it.
        """
        schema = self._shape.schema
        branches = [b for key in _COMBINED for b in schema.get(key, ()) if isinstance(b, dict)]
        options: dict[str, list[Json]] = {}
        for name, field in (pair for b in branches for pair in b.get("properties", {}).items()):
            if field not in options.setdefault(name, []):
                options[name].append(field)
        fields = {name: {"anyOf": some} if some[1:] else some[0] for name, some in options.items()}
        kept = {key: value for key, value in schema.items() if key not in _NOT_AT_TOP}
        return kept | {"properties": fields | schema["properties"]}

    def accesses(self, ctx: Context, values: Any) -> Sequence[Access]:
        return [Access("tool")]

    async def run(self, ctx: Context, values: Any) -> Outcome:
        arguments = values
        earlier = list[Json]()
        try:
            while (
                outcome := await make_call(frame_of(ctx), self._exchange, arguments)
            ).note == ANSWERS:
                asked = outcome.value
                answers = {
                    key: await _ask(ctx, q, asked["live"]) for key, q in asked["questions"].items()
                }
                earlier += answers.values()
                given = (
                    earlier
                    if asked["live"]
                    else {"input_responses": answers, "request_state": asked["state"]}
                )
                arguments = values | {ANSWERS: given}
            return outcome
        finally:
            if frame_of(ctx).record.outcome:  # It was closed while a question was open.
                submit(self._connection.drop(ctx.idempotency_key))


async def _ask(ctx: Context, question: Json, live: bool) -> Json:
    shape = _Schema(question.get("requestedSchema") or {})
    fields = shape.schema["properties"]
    needed = list(fields) if len(fields) == 1 else shape.schema.get("required", [])

    def content(text: str) -> Json:
        if text.lstrip().startswith("{") or len(needed) != 1:
            given = json_object(text) if fields else {}
        elif fields[needed[0]].get("type") == "string":
            given = {needed[0]: text}
        else:
            literal = {"yes": "true", "no": "false"}.get(text.lower(), text)
            given = json_object(f"{{{as_text([needed[0]])[1:-1]}: {literal}}}")
        if given is None:
            raise ToolError(f"Answer with a JSON object that has {', '.join(fields)}.")
        return dict(shape.load(given))

    def check(answer: Answer) -> None:
        if answer.verdict == "answer":
            content(answer.text)

    lines = [
        question["message"],
        question.get("url", ""),
        f"Fields: {', '.join(fields)}" if fields else "",
    ]
    if live:
        lines.append("If the process that got this has ended, answering calls the tool again.")
    _, answer = await frame_of(ctx).request(
        "question", shape.schema, "\n".join(filter(None, lines)), check=check
    )
    return (
        {"action": "accept", "content": content(answer.text)}
        if answer.verdict == "answer"
        else {"action": "decline"}
    )


class _Exchange(Tool):
    """One exchange with an MCP server, which ends in the call's result or in questions."""

    relayed = True
    shape = _Schema({})

    def __init__(self, name: str, own_name: str, connection: Connection, address: Address) -> None:
        self.name = name
        self._own_name = own_name
        self._connection = connection
        self.timeout = address.timeout and address.timeout / 1000

    async def run(self, ctx: Context, values: Any) -> Outcome:
        key = ctx.idempotency_key.rpartition("/")[0]
        arguments = {name: value for name, value in values.items() if name != ANSWERS}
        try:
            result = await _on_its_loop(self._send(key, arguments, values.get(ANSWERS, {})))
        except ConnectionError:
            note = "Outcome unknown: its server went away. It is started again for the next call."
            return Outcome(status="unknown", note=note)
        if isinstance(result, Question):
            return Outcome({"live": True, "questions": {"": _plain(result.params)}}, note=ANSWERS)
        if isinstance(result, types.InputRequiredResult):
            requests = result.input_requests or {}
            if not all(isinstance(request, types.ElicitRequest) for request in requests.values()):
                raise ToolError("The server asked for sampling or roots, which are not supported.")
            questions = {name: _plain(request.params) for name, request in requests.items()}
            return Outcome(
                {"live": False, "questions": questions, "state": result.request_state}, note=ANSWERS
            )
        outcome = _outcome(result.content, "failed" if result.is_error else "done")
        structured = result.structured_content
        return (
            outcome
            if outcome.value or structured is None
            else msgspec.structs.replace(outcome, value=structured)
        )

    async def _send(self, key: str, arguments: Json, given: Any) -> Any:
        connection = self._connection
        if isinstance(given, dict):
            if answers := given.get("input_responses"):
                given = given | {
                    "input_responses": {k: types.ElicitResult(**a) for k, a in answers.items()}
                }
            return await connection.call(key, self._own_name, arguments, given)
        if connection.is_waiting(key):
            return await connection.answer(key, given[-1])
        if given[-1]["action"] != "accept":
            raise ToolError("The user declined to answer the server's question.")
        result = await connection.call(key, self._own_name, arguments, {})
        for answer in given:
            if isinstance(result, Question):
                result = await connection.answer(key, answer)
        return result


def _plain(model: Any) -> Json:
    return dict(model.model_dump(mode="json", by_alias=True, exclude_none=True))


def _outcome(contents: Sequence[Any], status: Any = "done") -> Outcome:
    texts = []
    media = []
    for item in (getattr(content, "resource", content) for content in contents):
        data = getattr(item, "data", None) or getattr(item, "blob", None)
        if data and item.mime_type in _SHOWN:
            media.append(Media(item.mime_type, base64.b64decode(data)))
        elif hasattr(item, "text"):
            texts.append(item.text)
        else:
            texts.append(f"[{getattr(item, 'uri', 'Data')}: {item.mime_type}]")
    return Outcome(well_formed("\n".join(texts)), status, media=tuple(media))


class _Resources(DeclaresAccess):
    """The tool that lists and reads an MCP server's resources."""

    kind = "read"
    read_only = True
    shape = _Schema({"properties": {"uri": {"type": "string"}}})

    def __init__(self, server: str, connection: Connection) -> None:
        self.name = f"mcp__{server}__read_resource"
        self._connection = connection
        self.description = f"Read a resource of {server}; with no uri, list them."

    def accesses(self, ctx: Context, values: Any) -> Sequence[Access]:
        return [Access("tool")]

    async def run(self, ctx: Context, values: Any) -> Outcome:
        use = self._connection.use
        if uri := values.get("uri"):
            return _outcome(
                (await _on_its_loop(use(lambda client: client.read_resource(uri)))).contents
            )
        listed = await _on_its_loop(use(_all_resources))
        return Outcome("\n".join(f"{one.uri} {one.description or one.name}" for one in listed))


async def _all_resources(client: Client) -> list[types.Resource]:
    pages = [await client.list_resources()]
    while (cursor := pages[-1].next_cursor) and len(pages) < MOST_PAGES:
        pages.append(await client.list_resources(cursor=cursor))
    return [resource for page in pages for resource in page.resources]
