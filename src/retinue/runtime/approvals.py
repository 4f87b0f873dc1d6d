"""Whether an operator's answer can be taken, and whether it was."""

import re

from retinue.errors import AlreadyAnswered, InvalidAnswer, UnknownRequest
from retinue.events import Answer, Request
from retinue.runtime.history import History


def open_request(history: History, request_id: str | None, session: str) -> Request:
    pending = history.pending
    if request_id is None and len(pending) == 1:
        return next(iter(pending.values()))
    if request_id in pending:
        return pending[request_id]
    listed = ", ".join(f"{request.id} ({request.tool})" for request in pending.values())
    still_open = f"Open: {listed}." if pending else "Nothing is waiting."
    if not pending and history.open_turns:
        still_open += f" If its process has died, go on with: retinue resume {session}"
    number = re.fullmatch(r"r([1-9][0-9]{0,9})", str(request_id))
    if number and int(number[1]) <= history.request_count:
        raise AlreadyAnswered(f"Request {request_id} was already settled. {still_open}")
    if request_id is None and pending:
        raise UnknownRequest(f"Session {session} has several requests; name one. {still_open}")
    if request_id is None and history.request_count:
        raise AlreadyAnswered(f"Every request of session {session} was already settled.")
    named = f"request {request_id!r}" if request_id else "open request"
    raise UnknownRequest(f"Session {session} has no {named}. {still_open}")


def check_fit(request: Request, answer: Answer) -> None:
    if answer.verdict == "answer" and request.kind == "approval":
        raise InvalidAnswer(f"Request {request.id} asks for approval: approve or deny it.")
    if answer.verdict == "approve" and request.kind == "question":
        raise InvalidAnswer(f"Request {request.id} is a question: answer or deny it.")
    if answer.arguments is not None and request.kind != "approval":
        raise InvalidAnswer(f"Request {request.id} can only run again with the same arguments.")


def check_taken(history: History, answer: Answer) -> None:
    """Raise if this answer was rejected, or lost a race with another."""
    if reason := history.rejections.get(answer.token):
        raise InvalidAnswer(f"{reason} Request {answer.request} is still open.")
    asking = history.requests.get(answer.request)
    taken = asking.answer if asking else None
    if answer.request not in history.pending and (taken is None or taken.token != answer.token):
        raise AlreadyAnswered(f"Request {answer.request} was settled before this answer came.")
