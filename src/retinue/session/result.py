"""What a session reports when it comes to rest."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from retinue.errors import ToolError
from retinue.events import Request, Status
from retinue.messages import Json, Usage, as_text, json_copy
from retinue.models.prices import price_of, total
from retinue.runtime.history import History
from retinue.runtime.history.records import CallRecord


class Denial(Struct, frozen=True):
    """A call that was denied, or a question that nobody could be asked, with the reason."""

    agent: str
    tool: str
    arguments: Json
    reason: str


@dataclass(frozen=True, slots=True)
class Result[Output = str]:
    """How one user turn stands."""

    session: str
    status: Status
    output: Output | None = None
    """The answer, also while an earlier turn's request is open. An untyped agent that was
    stopped gives its partial text."""
    pending: list[Request] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    """The usage of the whole tree in this turn, across its resumes."""
    usage_by_agent: dict[str, Usage] = field(default_factory=dict)
    denied: list[Denial] = field(default_factory=list)
    error: str = ""
    """Why it is `failed`, `limited` or `cancelled`."""
    note: str = ""
    """What else there is to say of an answer, such as where a worktree's changes are."""
    _value: Any = field(default=None, repr=False)
    _spent: tuple[tuple[str, str, Usage], ...] = field(default=(), repr=False)

    @property
    def cost(self) -> float | None:
        """The turn's cost in dollars, at list prices. None if the price of any model is unknown."""
        return total(list(self.cost_by_agent.values()))

    @property
    def cost_by_agent(self) -> dict[str, float | None]:
        prices: dict[str, list[float | None]] = {}
        for agent, model, usage in self._spent:
            prices.setdefault(agent, []).append(price_of(model, usage))
        return {agent: total(own) for agent, own in prices.items()}

    def to_json(self) -> Json:
        costs = self.cost_by_agent
        return {
            "session": self.session,
            "status": self.status,
            "output": self._value,
            "usage": asdict(self.usage) | {"cost": total(list(costs.values()))},
            "usage_by_agent": {
                name: asdict(used) | {"cost": costs[name]}
                for name, used in self.usage_by_agent.items()
            },
            "denied": [asdict(denial) for denial in self.denied],
            "pending": [asdict(request) for request in self.pending],
            "note": self.note or None,
            "error": self.error or None,
        }


def result_of(
    session: str,
    history: History,
    record: CallRecord | None = None,
    load: Callable[[Any], Any] | None = None,
) -> Result[Any]:
    """The result of a turn, by default the latest. `load` turns a typed output into its type."""
    record = record or history.latest
    if record is None:
        return Result(session, "failed", error="Its process died before its message was stored.")
    turn = record.turn
    outcome = record.outcome
    status = record.status
    value = output = None
    error = note = ""
    if outcome is None:
        stall = history.stall_in(record)
        error = stall.note if stall else ""
        if history.resumable and not history.pending:  # It waits on a turn that has stalled.
            status = history.status
            error = result_of(session, history).error
    elif status != "done":
        error = outcome.note
        value = output = None if load else json_copy(outcome.value) or None
    elif outcome.command and load:
        note = outcome.text
    else:
        note = outcome.note
        value = json_copy(outcome.value)
        try:
            output = load(value) if load else value
        except ToolError as unfit:
            status = "failed"
            error = f"The stored result does not fit the agent's output type: {unfit}."
    # A request that was open when it ended is still open.
    waits = (history.calls[request.path].turn for request in history.pending.values())
    if status == "done" and any(other.began < record.ended for other in waits):
        status = "paused"
    denied = {
        (call.tool, as_text(call.arguments)): Denial(
            call.parent.agent, call.tool, json_copy(call.arguments or {}), call.outcome.note
        )
        for call in reversed(turn.denied)
        if call.parent and call.outcome
    }
    declined = [
        Denial(one.agent, one.tool, one.arguments, f"Nobody could be asked: {one.message}")
        for one in turn.declined
        if history.calls.get(one.path) not in turn.denied
    ]
    return Result(
        session,
        status,
        output,
        pending_of(history),
        sum(turn.usage.values(), Usage()),
        dict(turn.usage),
        [*reversed(denied.values()), *declined],
        error,
        note,
        value,
        tuple(turn.spent),
    )


def result_while_queued(session: str, history: History) -> Result[Any]:
    """The result of a message whose turn has not begun."""
    if not history.resumable:
        return Result(session, "paused", pending=pending_of(history))
    ahead = result_of(session, history)
    error = f"The message is queued behind a turn that has stalled. {ahead.error}"
    return Result(session, ahead.status, pending=ahead.pending, error=error)


def pending_of(history: History) -> list[Request]:
    """Return copies of the open requests.

    The usual way to edit a call is to change its request's arguments.
    """
    return [replace(one, arguments=json_copy(one.arguments)) for one in history.pending.values()]
