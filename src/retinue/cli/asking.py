"""Settling a request at a terminal. The caller does the asking, so it may be sync or async."""

from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any

from retinue.cli.terminal import complain
from retinue.events import Request
from retinue.messages import Json, json_object
from retinue.session.result import Result
from retinue.session.session import Session

Action = Callable[[Session[Any]], Awaitable[Result[Any]]]


def dialogue(request: Request) -> Generator[str, str, Action | None]:
    """Yields questions and is sent their answers. None leaves the request for later."""
    if request.kind == "question":
        text = yield "Your answer (empty for later): "
        return partial(Session.answer, request=request.id, text=text) if text else None
    always = f"[s]ession: {', '.join(request.grant)}, " if request.grant else ""
    question = {
        "approval": f"Approve? [y]es, {always}[n]o, [e]dit, [l]ater: ",
        "unknown-outcome": "Run it again? [y]es, [n]o, [a]nswer with its result, [l]ater: ",
    }[request.kind]
    while True:
        match (yield question).lower(), request.kind:
            case "y" | "yes", _:
                return partial(Session.approve, request=request.id)
            case "s" | "session", "approval" if request.grant:
                return partial(Session.approve, request=request.id, always=True)
            case "n" | "no", _:
                return partial(Session.deny, request=request.id, reason=(yield "Why (optional)? "))
            case "e" | "edit", "approval":
                if (changes := json_object((yield "Arguments to change, as JSON: "))) is not None:
                    return partial(approve_with, request_id=request.id, changes=changes)
                complain("""That is not a JSON object, such as {"price": 20}.""")
            case "a" | "answer", "unknown-outcome":
                return partial(Session.answer, request=request.id, text=(yield "Its result: "))
            case "l" | "later", _:
                return None
            case _:
                complain("Type one of those letters. To write a message instead, type l first.")


async def approve_with(
    session: Session[Any], request_id: str | None, changes: Json | None, always: bool | str = False
) -> Result[Any]:
    """Approve a request with some arguments changed. Those that are not named stay as they were."""
    if changes is not None:
        matches = [r for r in await session.pending() if request_id in (None, r.id)]
        if len(matches) == 1:
            request_id = matches[0].id
            changes = matches[0].arguments | changes
    return await session.approve(request_id, changes, always=always)
