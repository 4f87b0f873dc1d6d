"""An agent is a tool whose body is the reason-and-act loop."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, Self
from zlib import crc32

from retinue.errors import ConfigError, StoreError, ToolError
from retinue.events import MessageAdded, Outcome, PrefixSet
from retinue.messages import Json, Reply, as_text, well_formed
from retinue.models import ModelRequest
from retinue.models.resolve import Choice
from retinue.runtime import background
from retinue.runtime.answering import keep_answer, refuse_to_end, withhold_answer
from retinue.runtime.background import WITHDRAW
from retinue.runtime.calls import enter
from retinue.runtime.context import Context
from retinue.runtime.extension import Hook, Toolset
from retinue.runtime.frame import Frame, frame_of, gather_all
from retinue.runtime.functions import ToolLike, as_tool
from retinue.runtime.history.folds import WITHDRAWN
from retinue.runtime.history.records import CallRecord
from retinue.runtime.model_call import ask_model
from retinue.runtime.run import Stalled
from retinue.runtime.shapes import output as typed
from retinue.runtime.shapes.fields import Fields, shape_of
from retinue.runtime.speaker import Instructions, Speaker
from retinue.runtime.speaking import await_thread
from retinue.runtime.toolbox import Toolbox

if TYPE_CHECKING:
    from retinue.runtime.shapes.schema import Shape


class Agent[Output = str](Speaker):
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
    transfers: list[Agent[Any]]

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
        self.name = name
        self.instructions = instructions
        self.model = model
        self.description = description or f"Hand a task to the {name} agent."
        self.approval = approval
        self.once = once
        self.output_key = output_key
        if after_turn not in ("return", "report", "stay"):
            raise ConfigError(f"after-turn is return, report or stay, not {after_turn!r}.")
        self.transfers = list(transfers)
        self.after_turn = after_turn
        self.transfer_back = transfer_back
        self.effort = effort
        self.max_turns = max_turns
        self._inputs = None if inputs is None else shape_of(inputs, f"The inputs of {name}")
        if self._inputs and self._inputs.schema.get("type") != "object":
            raise ConfigError(f"The inputs of {name} must be named: a map, a model or a dataclass.")
        plain = output is None or output is str
        self.output = None if plain else shape_of(output, f"The output of {name}")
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
        self.toolbox = Toolbox(own if WITHDRAW.name in names else [*own, WITHDRAW], self.name)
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

    async def run(self, ctx: Context, values: Any) -> Outcome:
        frame = frame_of(ctx)
        return await self.work_on(frame, self.brief(values), frame.depth + (self.kind == "agent"))

    def brief(self, values: Any) -> str:
        """Format a caller's arguments as the message that starts the thread."""
        if self._inputs is None:
            return str(values["context"])
        given = self._inputs.dump(values).items()
        return "\n".join(
            f"{name}: {as_text([value])[1:-1] if chr(10) in str(value) else as_text(value)}"
            for name, value in given
            if value is not None
        )

    async def work_on(self, caller: Frame, prompt: str, depth: int) -> Outcome:
        setup = caller.run.setup
        frame = caller.child(caller.record)
        try:
            frame.agent = self
            frame.depth = depth
            frame.speaking = frame.record
            # The session has already chosen the main agent's model.
            is_main_agent = frame.record.parent is None and self.name == frame.record.tool
            if self.model and not is_main_agent:
                frame.model = setup.models.resolve(self.model, lambda: caller.model)
            if self.hooks:
                frame.hooks = frame.hooks.plus(self.hooks)
            frame.run.history.progress_of(frame.record)  # Format 1 did not say that a flow has one.
            frame.begin_stage(f"turn {len(frame.record.transfers)}")
            outcome = await frame.hooks.turn(frame, prompt)
            frame.checkpoint(is_repeat=False)
            only_presides = self.transfers and not caller.speakers
            return outcome if only_presides else keep_answer(frame, outcome)
        except Exception as error:
            if not isinstance(error, StoreError):
                withhold_answer(frame)
                frame.checkpoint(is_repeat=False)
            if isinstance(error, ToolError):
                refuse_to_end(frame, error)
            raise
        finally:
            frame.close()

    async def converse(self, ctx: Context, prompt: str) -> Outcome:
        """Run the reason-and-act loop, from wherever the thread stands."""
        frame = frame_of(ctx)
        progress = frame.progress
        if not frame.record.brief:
            await await_thread(frame)
            background.tell_of_waiting(frame)
            frame.run.record(MessageAdded(prompt or "Begin.", path=frame.path))
        next_request = await _requests(frame)
        while True:
            if progress.unanswered:
                await _run_calls(frame, progress.steps[-1])
            elif await background.catch_up(frame):
                if frame.run.history.has_media:
                    await frame.run.load_media(frame.thread)
                await ask_model(frame, next_request())
            elif progress.answer is None:
                return Outcome(status="cancelled", note=WITHDRAWN)
            elif (outcome := _conclude(frame, progress.answer)) is None:
                continue
            elif outcome.status != "done" or not await background.await_news(frame):
                return outcome


async def run_agent(ctx: Context, prompt: str) -> Outcome:
    """Run the agent's own loop or flow. This is the innermost turn hook."""
    frame = frame_of(ctx)
    record = frame.record
    progress = frame.progress
    if frame.agent.kind == "flow":
        has_begun = bool(record.made) or (frame.path, "1") in frame.run.history.reads
    else:
        has_begun = bool(progress.steps or progress.answer)
    frame.checkpoint(is_repeat=has_begun and frame.answer is None)
    hooks = frame.begin_stage("")
    frame.answer = None
    try:
        if frame.run.history.background:
            background.restart(frame)
            background.stop_orphans(frame)
        outcome = await frame.agent.converse(frame, prompt)
    except ToolError as error:
        if not isinstance(error, Stalled):
            await background.outlast(frame)
        raise
    finally:
        frame.return_to(hooks)
    if outcome.status == "done":
        frame.answer = outcome
    if frame.run.history.background:
        await background.outlast(frame)
    return outcome


@cache
def _context_shape() -> Shape:
    note = "The task, with every fact that it needs. It sees nothing else of this conversation."
    return shape_of({"context": {"description": note}}, "An agent")


async def _run_calls(frame: Frame, step: list[CallRecord]) -> None:
    find = frame.toolbox.call
    calls = [
        enter(frame, record, find(record.call.name, record.arguments))
        for record in step
        if record.call and not (record.outcome or record.background)
    ]
    await (calls[0] if len(calls) == 1 else gather_all(calls))


async def _requests(frame: Frame) -> Callable[[], ModelRequest]:
    """Return a function that builds each model request.

    A change of system prompt or tools is stored as an event.
    """
    agent = frame.agent
    record = frame.record
    thread = frame.thread
    computed = None
    stored = (record.instructions or {}).get(agent.name)
    if isinstance(agent.instructions, str):
        instructions = agent.instructions
    elif stored is not None:
        instructions = computed = stored
    else:
        made = agent.instructions(frame)
        instructions = computed = well_formed(await made if inspect.isawaitable(made) else made)
        frame.checkpoint(is_repeat=False)
    system = "\n\n".join(filter(None, [instructions, *agent.guidance]))
    digest = crc32(system.encode())
    schema = agent.output.schema if agent.output else None

    def next_request() -> ModelRequest:
        toolbox = frame.toolbox
        prefix = digest << 16 ^ toolbox.digest
        unstored = computed is not None and agent.name not in (record.instructions or ())
        if unstored or prefix != thread.prefixes.get(agent.name):
            frame.run.record(PrefixSet(agent.name, prefix, computed, path=frame.path))
        messages = tuple(thread.messages)
        return ModelRequest(
            system,
            messages,
            toolbox.specs,
            schema,
            effort=agent.effort,
        )

    return next_request


def _conclude(frame: Frame, reply: Reply) -> Outcome | None:
    """Turn a final reply into an outcome, or ask for a better reply and return None."""
    agent = frame.agent
    record = frame.record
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
        if frame.progress.corrections >= typed.RETRIES:
            return record.cut_short("failed", f"{agent.name} gave no valid result: {error}.")
        frame.run.record(MessageAdded(typed.correction(error), "correction", path=frame.path))
        return None
