"""Hooks as plain functions, sync or async, that run before and after each point."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from retinue.errors import StoreError
from retinue.events import Outcome
from retinue.messages import Reply
from retinue.models import ModelRequest
from retinue.runtime.context import Context
from retinue.runtime.extension import Call, Hook, NextCall, NextRequest, NextTurn
from retinue.runtime.functions import outcome_of

Callback = Callable[..., Any] | None


def refuse(reason: str) -> Outcome:
    """Make an outcome for a `before_` callback to return.

    Nothing runs, and the reason is the result.
    """
    return Outcome(status="denied", note=f"Not run: {reason}")


def hand_to(agent: str) -> Outcome:
    """Make an outcome for a turn callback to return, so that this agent speaks next.

    It must be one of the team's transfers.
    """
    return Outcome(speaker=agent)


@dataclass(frozen=True, eq=False, kw_only=True)
class Callbacks(Hook):
    """A hook made of plain functions, which run before and after each point or on its errors.

    Each takes the context and the subject; `after_` also the result, and `on_` the exception.
    Returning None changes nothing. From `before_`, a new subject (a prompt, a `ModelRequest`, a
    `Call`) takes the old one's place. Any other value is the result.
    """

    before_turn: Callback = None
    after_turn: Callback = None
    on_turn_error: Callback = None
    before_model: Callback = None
    after_model: Callback = None
    on_model_error: Callback = None
    before_tool: Callback = None
    after_tool: Callback = None
    on_tool_error: Callback = None

    async def turn(self, ctx: Context, prompt: str, proceed: NextTurn) -> Outcome:
        callbacks = self.before_turn, self.after_turn, self.on_turn_error
        return outcome_of(await _around(ctx, prompt, proceed, *callbacks), "A hook")

    async def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Reply:
        callbacks = self.before_model, self.after_model, self.on_model_error
        reply: Reply | str = await _around(ctx, request, proceed, *callbacks)
        return Reply(reply) if isinstance(reply, str) else reply

    async def tool(self, ctx: Context, call: Call, proceed: NextCall) -> Outcome:
        callbacks = self.before_tool, self.after_tool, self.on_tool_error
        return outcome_of(await _around(ctx, call, proceed, *callbacks), "A hook")


async def _around(
    ctx: Context,
    subject: Any,
    proceed: Callable[[Context, Any], Awaitable[Any]],
    before: Callback,
    after: Callback,
    on_error: Callback,
) -> Any:
    if (said := await _invoke(before, ctx, subject)) is not None:
        if type(said) is not type(subject):
            return said
        subject = said
    try:
        result = await proceed(ctx, subject)
    except StoreError:
        raise
    except Exception as error:
        if (said := await _invoke(on_error, ctx, subject, error)) is None:
            raise
        return said
    said = await _invoke(after, ctx, subject, result)
    if isinstance(result, Reply) and isinstance(said, str):  # What it cost still counts.
        return replace(result, text=said, calls=(), opaque=None)
    if isinstance(result, Outcome) and result.speaker and not isinstance(said, Outcome | None):
        return replace(outcome_of(said, "A hook"), speaker=result.speaker)
    return result if said is None else said


async def _invoke(callback: Callback, *arguments: Any) -> Any:
    said = callback(*arguments) if callback else None
    return await said if inspect.isawaitable(said) else said
