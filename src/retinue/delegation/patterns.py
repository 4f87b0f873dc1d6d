"""The three common flows. Each takes one task as text."""

from collections.abc import Awaitable, Callable, Sequence
from html import escape
from typing import Any, Self

from msgspec.structs import replace

from retinue.delegation.flows import Flow, call_for_outcome
from retinue.errors import ConfigError
from retinue.events import Outcome
from retinue.messages import wrapped
from retinue.runtime.agent import Agent
from retinue.runtime.context import Context
from retinue.runtime.frame import frame_of
from retinue.runtime.functions import ToolLike, tool
from retinue.runtime.run import Stalled
from retinue.runtime.slots import Slot

Steps = Sequence[Agent[Any]]
_STEP = Slot("loop step", tuple[str, int], "below")
"""The path of the nearest loop, and the number of the step that it is taking."""
_EXITS = Slot("exit", int, "turn")
"""The step that asked to end a loop, by the loop's path."""


class Pattern(Flow[Any]):
    """A flow that runs its steps as a sequence, in parallel or in a loop."""

    def __init__(
        self,
        shape: str,
        name: str,
        steps: Steps,
        body: Callable[[Context, Steps, str], Awaitable[Outcome]],
        options: dict[str, Any],
    ) -> None:
        if not steps or not all(isinstance(step, Agent) for step in steps):
            raise ConfigError(f"Write {shape}(name, [agents]), with at least one agent or flow.")

        async def run(ctx: Context, task: str) -> Any:
            assert isinstance(ctx.agent, Pattern)
            return await body(ctx, ctx.agent.members, task)

        names = ", ".join(step.name for step in steps)
        super().__init__(run, name, **{"description": f"Runs a {shape} of {names}."} | options)
        self.pattern = shape
        self.members = list(steps)
        self.steps = list(steps)

    def plus(self, *tools: ToolLike) -> Self:
        other = super().plus(*tools)
        if self.pattern != "loop" and exit_loop in tools:  # An inner loop has an exit of its own.
            other.members = [member.plus(exit_loop) for member in self.members]
        return other


def sequence(name: str, steps: Steps, **options: Any) -> Flow[Any]:
    """Make a flow that runs the steps in order.

    Each step gets the task and the earlier steps' results. The last result is the flow's.
    """

    async def body(ctx: Context, steps: Steps, task: str) -> Outcome:
        results: dict[str, Outcome] = {}
        for step in steps:
            outcome = results[step.name] = await _step(ctx, step, task, results)
            if outcome.status != "done":
                break
        return outcome

    flow = Pattern("sequence", name, steps, body, options)
    flow.output = steps[-1].output
    return flow


def parallel(name: str, steps: Steps, **options: Any) -> Flow[Any]:
    """Make a flow that gives every step the task, side by side.

    The result maps their names to their results.
    """
    if len({getattr(step, "name", None) for step in steps}) < len(steps):
        raise ConfigError(f"The steps of {name} need different names.")

    async def body(ctx: Context, steps: Steps, task: str) -> Outcome:
        outcomes = dict.fromkeys((step.name for step in steps), Outcome())

        async def take(step: Agent[Any]) -> None:
            try:
                outcomes[step.name] = await _step(ctx, step, task, {})
            except Stalled as stall:
                outcomes[step.name] = stall.outcome
                raise

        try:
            await ctx.parallel(*map(take, steps))
        except Stalled as stall:
            whole = _side_by_side(outcomes)
            so_far = replace(stall.outcome, value=whole.value)
            raise Stalled(so_far, f"{whole.note} {stall.cause}") from None
        return _side_by_side(outcomes)

    return Pattern("parallel", name, steps, body, options)


def _side_by_side(named: dict[str, Outcome]) -> Outcome:
    value = {name: one.value if one.status == "done" else one.text for name, one in named.items()}
    if failed := [name for name, one in named.items() if one.status != "done"]:
        return Outcome(value, "failed", f"These steps did not finish: {', '.join(failed)}.")
    return Outcome(value, note=" ".join(f"{n}: {o.note}" for n, o in named.items() if o.note))


def loop(
    name: str, steps: Steps, *, max_rounds: int = 5, result: str | None = None, **options: Any
) -> Flow[Any]:
    """Repeat the steps until one calls `exit_loop`, or for `max_rounds`.

    Each step gets the task and every step's latest result. The flow's result is the latest of the
    step named `result`, by default the first.
    """
    names = [getattr(step, "name", "") for step in steps]
    if max_rounds < 1 or result not in (None, *names):
        raise ConfigError(f"{name} needs max_rounds of 1 or more, and one of its steps as result.")

    async def body(ctx: Context, steps: Steps, task: str) -> Outcome:
        latest: dict[str, Outcome] = {}
        for number, step in enumerate([step.plus(exit_loop) for step in steps] * max_rounds, 1):
            _STEP.set(ctx, (ctx.path, number))
            outcome = latest[step.name] = await _step(ctx, step, task, latest)
            if outcome.status != "done":
                return outcome
            if _EXITS.get(ctx, ctx.path) == number:  # On a replay, it is stored from the start.
                return latest.get(result or names[0], outcome)
        note = f"{name} stopped after {max_rounds} rounds, without an exit."
        return Outcome(latest[result or names[0]].value, note=note)

    return Pattern("loop", name, steps, body, options)


@tool(read_only=True)
async def exit_loop(ctx: Context) -> str:
    """End the loop after this step. Call it when the work needs no more rounds."""
    if step := _STEP.get(ctx):
        loop_path, number = step
        _EXITS.set(ctx, number, loop_path)
    return "The loop will end. Give your answer."


def _step(
    ctx: Context, step: Agent[Any], task: str, results: dict[str, Outcome]
) -> Awaitable[Outcome]:
    earlier = [wrapped("result", f'of="{escape(name)}"', one.text) for name, one in results.items()]
    return call_for_outcome(frame_of(ctx), step, "\n\n".join([task, *earlier]), {})
