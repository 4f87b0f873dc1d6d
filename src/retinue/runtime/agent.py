"""An agent is a tool whose body is the reason-and-act loop."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence, Set
from copy import copy
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, Self
from zlib import crc32

from retinue.errors import ConfigError, StoreError, ToolError
from retinue.events import MessageAdded, Outcome, PrefixSet
from retinue.messages import Json, Reply, as_text, well_formed
from retinue.models import ModelRequest
from retinue.models.base import Stakes
from retinue.models.resolve import Choice
from retinue.runtime import background
from retinue.runtime import output as typed
from retinue.runtime.answering import keep_answer, refuse_to_end, withhold_answer
from retinue.runtime.background import WITHDRAW
from retinue.runtime.calls import enter
from retinue.runtime.context import Context, gather_all
from retinue.runtime.fields import Fields, shape_of
from retinue.runtime.functions import ToolLike, as_tool
from retinue.runtime.history.folds import WITHDRAWN
from retinue.runtime.history.records import CallRecord
from retinue.runtime.hooks import Hook
from retinue.runtime.model_call import ask_model
from retinue.runtime.overflow import READ_OUTPUT
from retinue.runtime.run import Stalled
from retinue.runtime.speaking import await_thread
from retinue.runtime.tool import Tool, Toolbox, Toolset

if TYPE_CHECKING:
    from retinue.runtime.schema import Shape

Instructions = str | Callable[[Context], str | Awaitable[str]]


class Agent[Output = str](Tool):
    """A model with instructions and tools. Put it in another agent's `tools` to delegate to it.

    Args:
        instructions: Its system prompt, or a function of the context that gives it.
        description: Tells a caller when to use it.
        model: `provider:name`, an alias, a `Model`, or a list to fall back on. The
            default is its caller's.
        inputs: Named, typed parameters for its caller to give, in place of one `context` string.
        output: The type of its result.
        output_key: Its result is saved in the session's state under this key.
        transfers: The agents to which it may hand the conversation.
        after_turn: Once it has been handed the conversation and has answered: `return` gives the
            next message to the coordinator, `report` hands back at once, and `stay` keeps it.
        transfer_back: Whether one that stays may hand over to its parent and its peers.
        effort: How hard its model should reason, such as `low` or `high`.
        max_turns: The most replies with calls for one task; it is then asked for its answer.
        approval: As for `tool`: whether delegating to it needs the operator's word.
    """

    kind: Literal["agent", "flow"] = "agent"
    has_thread = True
    _own_stakes: Set[Stakes] = frozenset({"unknown"})

    def __init__(
        self,
        name: str,
        instructions: Instructions = "",
        *,
        description: str = "",
        model: Choice | None = None,
        tools: Iterable[ToolLike] = (),
        inputs: Fields | None = None,
        output: type[Output] | Json | None = None,
        output_key: str | None = None,
        transfers: Sequence[Agent[Any]] = (),
        after_turn: Literal["return", "report", "stay"] = "return",
        transfer_back: bool = True,
        effort: str | None = None,
        max_turns: int | None = None,
        hooks: Sequence[Hook] = (),
        approval: bool | Callable[..., Any] = False,
        once: bool = False,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise ConfigError(f"An agent's first argument is its name, which cannot be {name!r}.")
        self.name, self.instructions, self.model = name, instructions, model
        self.description = description or f"Hand a task to the {name} agent."
        self.approval, self.once, self.output_key = approval, once, output_key
        if after_turn not in ("return", "report", "stay"):
            raise ConfigError(f"after-turn is return, report or stay, not {after_turn!r}.")
        self.transfers, self.after_turn = list(transfers), after_turn
        self.transfer_back, self.effort, self.max_turns = transfer_back, effort, max_turns
        self._inputs = None if inputs is None else shape_of(inputs, f"The inputs of {name}")
        if self._inputs and self._inputs.schema.get("type") != "object":
            raise ConfigError(f"The inputs of {name} must be named: a map, a model or a dataclass.")
        plain = output is None or output is str
        self.output: Shape | None = None if plain else shape_of(output, f"The output of {name}")
        self.equip(tools, hooks)

    def equip(self, tools: Iterable[ToolLike], hooks: Sequence[Hook] = ()) -> None:
        """Set its tools and hooks. It is public for the sake of agents that form a cycle."""
        self.tools = tuple(t if isinstance(t, Toolset) else as_tool(t) for t in tools)
        sets = [tool for tool in self.tools if isinstance(tool, Toolset)]
        own = [one for t in self.tools for one in (t.tools() if isinstance(t, Toolset) else [t])]
        companions = dict.fromkeys(tool.companion for tool in own if tool.companion)
        sets += companions
        own += [tool for kit in companions for tool in kit.tools()]
        names = {tool.name for tool in own}
        if READ_OUTPUT.name in names:
            raise ConfigError(
                f"{self.name} has a tool named {READ_OUTPUT.name!r}, a name that is reserved for "
                'reading on in long results. Give it another: @tool(name="...").'
            )
        built_in = [READ_OUTPUT] if WITHDRAW.name in names else [READ_OUTPUT, WITHDRAW]
        self.toolbox = Toolbox([*own, *built_in], self.name)
        self._own_stakes = {tool.stakes for tool in own}
        self.own_hooks = tuple(hooks)
        self.hooks = (*hooks, *(hook for kit in sets for hook in kit.hooks()))
        self.guidance = list(dict.fromkeys(filter(None, (kit.guidance() for kit in sets))))
        if self.output:
            self.guidance.append(typed.instructions(self.output))

    def plus(self, *tools: ToolLike) -> Self:
        """A copy with more tools."""
        other = copy(self)
        other.equip([*self.tools, *tools], self.own_hooks)
        return other

    @property
    def shape(self) -> Shape:
        return self._inputs or _context_shape()

    @property
    def stakes(self) -> Stakes:
        if self.approval or "high" in self._own_stakes:
            return "high"
        return "none" if self.kind == "agent" and self._own_stakes <= {"none"} else "unknown"

    async def run(self, ctx: Context, values: Any) -> Outcome:
        return await self.take_turn(ctx, self.brief(values), ctx.depth + (self.kind == "agent"))

    def brief(self, values: Any) -> str:
        """A caller's arguments as the message that starts the thread."""
        if self._inputs is None:
            return str(values["context"])
        given = self._inputs.dump(values).items()
        return "\n".join(
            f"{name}: {as_text([value])[1:-1] if chr(10) in str(value) else as_text(value)}"
            for name, value in given
            if value is not None
        )

    async def take_turn(self, caller: Context, prompt: str, depth: int) -> Outcome:
        setup = caller.run.setup
        ctx = caller.child(caller.record)
        try:
            ctx.agent, ctx.depth = self, depth
            if self.model and self.name != (None if ctx.record.parent else ctx.record.tool):
                ctx.model = setup.models.resolve(self.model, lambda: caller.model)
            if self.hooks:
                ctx.hooks = ctx.hooks.plus(self.hooks)
            ctx.run.history.progress_of(ctx.record)  # Format 1 did not say that a flow has one.
            ctx.begin_stage(f"turn {len(ctx.record.transfers)}")
            outcome = await ctx.hooks.turn(ctx, prompt)
            ctx.checkpoint(is_repeat=False)
            only_presides = self.transfers and caller.scope.get("floor") != ctx.path
            return outcome if only_presides else keep_answer(ctx, outcome)
        except Exception as error:
            if not isinstance(error, StoreError):
                withhold_answer(ctx)
                ctx.checkpoint(is_repeat=False)
            if isinstance(error, ToolError):
                refuse_to_end(ctx, error)
            raise
        finally:
            ctx.close()

    async def converse(self, ctx: Context, prompt: str) -> Outcome:
        """The loop. It goes on from wherever the thread stands."""
        progress = ctx.progress
        if not ctx.record.brief:
            await await_thread(ctx)
            background.tell_of_waiting(ctx)
            ctx.run.record(MessageAdded(prompt or "Begin.", path=ctx.path))
        next_request = await _requests(ctx)
        while True:
            if progress.unanswered:
                await _run_calls(ctx, progress.steps[-1])
            elif await background.catch_up(ctx):
                if ctx.run.history.has_media:
                    await ctx.run.load_media(ctx.thread)
                await ask_model(ctx, next_request())
            elif progress.answer is None:
                return Outcome(status="cancelled", note=WITHDRAWN)
            elif (outcome := _conclude(ctx, progress.answer)) is None:
                continue
            elif outcome.status != "done" or not await background.await_news(ctx):
                return outcome


async def speak(ctx: Context, prompt: str) -> Outcome:
    """The innermost turn hook."""
    record, progress = ctx.record, ctx.progress
    if ctx.agent.kind == "flow":
        has_begun = bool(record.made) or (ctx.path, "1") in ctx.run.history.reads
    else:
        has_begun = bool(progress.steps or progress.answer)
    ctx.checkpoint(is_repeat=has_begun and ctx.answer is None)
    hooks, ctx.answer = ctx.begin_stage(""), None
    try:
        if ctx.run.history.background:
            background.restart(ctx)
            background.stop_orphans(ctx)
        outcome = await ctx.agent.converse(ctx, prompt)
    except ToolError as error:
        if not isinstance(error, Stalled):
            await background.outlast(ctx)
        raise
    finally:
        ctx.return_to(hooks)
    if outcome.status == "done":
        ctx.answer = outcome
    if ctx.run.history.background:
        await background.outlast(ctx)
    return outcome


@cache
def _context_shape() -> Shape:
    note = "The task, with every fact that it needs. It sees nothing else of this conversation."
    return shape_of({"context": {"description": note}}, "An agent")


async def _run_calls(ctx: Context, step: list[CallRecord]) -> None:
    find = ctx.agent.toolbox.given(ctx.thread.marks).call
    calls = [
        enter(ctx, record, find(record.call.name, record.arguments))
        for record in step
        if record.call and not (record.outcome or record.background)
    ]
    await (calls[0] if len(calls) == 1 else gather_all(calls))


async def _requests(ctx: Context) -> Callable[[], ModelRequest]:
    """Builds each request. A change of system prompt or tools is an event."""
    agent, record, thread = ctx.agent, ctx.record, ctx.thread
    computed, stored = None, (record.instructions or {}).get(agent.name)
    if isinstance(agent.instructions, str):
        instructions = agent.instructions
    elif stored is not None:
        instructions = computed = stored
    else:
        made = agent.instructions(ctx)
        instructions = computed = well_formed(await made if inspect.isawaitable(made) else made)
        ctx.checkpoint(is_repeat=False)
    system = "\n\n".join(filter(None, [instructions, *agent.guidance]))
    digest, schema = crc32(system.encode()), agent.output.schema if agent.output else None

    def next_request() -> ModelRequest:
        toolbox = agent.toolbox.given(thread.marks)
        prefix = digest << 16 ^ toolbox.digest
        unstored = computed is not None and agent.name not in (record.instructions or ())
        if unstored or prefix != thread.prefixes.get(agent.name):
            ctx.run.record(PrefixSet(agent.name, prefix, computed, path=ctx.path))
        messages = tuple(thread.messages)
        return ModelRequest(
            system,
            messages,
            toolbox.specs,
            schema,
            effort=agent.effort,
            delegated=ctx.depth > 0,
            stakes=toolbox.stakes,
            agents=toolbox.agents,
        )

    return next_request


def _conclude(ctx: Context, reply: Reply) -> Outcome | None:
    """The outcome that a final reply gives; or None, having asked for a better one."""
    agent, record = ctx.agent, ctx.record
    if reply.stop == "length":
        why = f"{agent.name} was cut off, at the model's output limit or by its server."
        return record.cut_short("limited", why)
    if reply.stop == "refusal":
        return record.cut_short("failed", f"The model of {agent.name} refused to answer.")
    if agent.output is None:
        return Outcome(reply.text)
    try:
        return Outcome(typed.read(agent.output, reply.text))
    except ToolError as error:
        if ctx.progress.corrections >= typed.RETRIES:
            return record.cut_short("failed", f"{agent.name} gave no valid result: {error}.")
        ctx.run.record(MessageAdded(typed.correction(error), "correction", path=ctx.path))
        return None
