"""What a running call holds."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic

from msgspec.json import decode, encode
from typing_extensions import TypeVar

from retinue.errors import ToolError
from retinue.events import Answer, AnswerRejected, Asked, Marked, Request, RequestKind
from retinue.messages import Json
from retinue.models import Model
from retinue.runtime.history import CallRecord, Thread
from retinue.runtime.hooks import Chain
from retinue.runtime.run import Run
from retinue.runtime.state import save_state

if TYPE_CHECKING:
    from retinue.runtime.agent import Agent

Deps = TypeVar("Deps", default=Any)


class Strand:
    """A tree of calls under one task. It is at rest when none of them can go on."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.busy = 1

    def idle(self) -> None:
        self.busy -= 1
        if not self.busy:
            self._run.notify()


class Context(Generic[Deps]):
    """Annotate a tool's parameter with this to be given it. Hooks are always given it."""

    __slots__ = (
        "_blockers",
        "_counts",
        "_parent",
        "_uses_state",
        "agent",
        "depth",
        "hooks",
        "in_body",
        "model",
        "record",
        "run",
        "strand",
    )  # fmt: skip

    def __init__(
        self,
        run: Run,
        strand: Strand,
        record: CallRecord,
        agent: "Agent[Any]",
        model: Model,
        hooks: Chain,
        depth: int = 0,
        parent: "Context | None" = None,
    ) -> None:
        self.run, self.strand, self.record, self.hooks = run, strand, record, hooks
        self.agent, self.model, self.depth = agent, model, depth
        self._parent = parent
        self._blockers = 0
        self._counts: dict[str, int] | None = None
        self._uses_state = False
        self.in_body = False
        """A leaf's body has begun, and cannot be entered again to go on after a pause."""

    @property
    def path(self) -> str:
        """Names this execution, and stays the same across resumes."""
        return self.record.path

    @property
    def session(self) -> str:
        return self.run.setup.session

    @property
    def idempotency_key(self) -> str:
        """For an outside service that can drop a repeated request."""
        return f"{self.session}/{self.path}"

    @property
    def deps(self) -> Deps:
        return self.run.setup.deps  # type: ignore[no-any-return]

    @property
    def state(self) -> Json:
        """The session's state: JSON data, shared by the tree and stored when this call ends."""
        self._uses_state = True
        return self.run.history.state

    @property
    def thread(self) -> Thread:
        """The conversation of `agent`."""
        return self.record.nearest_thread()

    def mark(self, key: str) -> bool:
        """Give the thread a lasting mark. False if another call already had."""
        if key not in self.thread.marks:
            self.run.record(Marked(key, path=self.path))
        return self.thread.marks[key] == self.path

    def count(self, what: str) -> int:
        """1, 2, 3... in the order of asking, which is the same each time a call is entered."""
        self._counts = self._counts or {}
        number = self._counts[what] = self._counts.get(what, 0) + 1
        return number

    def save_state(self) -> None:
        if self._uses_state:
            save_state(self.run, self.path)

    def child(self, record: CallRecord) -> "Context":
        """The context of a call that this one waits for. It must be closed."""
        if self.record.outcome:  # It was stopped, and caught the cancellation.
            raise asyncio.CancelledError
        self.strand.busy += 1
        self._block()
        return Context(
            self.run, self.strand, record, self.agent, self.model, self.hooks, self.depth, self
        )

    def close(self) -> None:
        if self._parent:
            self._parent._unblock()
        self.strand.idle()

    async def wait(self, key: str) -> None:
        """Wait for a request's answer or a call's end, without keeping the session from rest."""
        woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def wake() -> None:
            if not woken.done():
                self._unblock()
                woken.set_result(None)

        self.run.sleep_until(key, wake)
        self._block()
        try:
            await woken
        finally:
            if woken.cancelled():
                self._unblock()

    async def ask(self, question: str) -> str | None:
        """Put a question to the operator, durably. None means that they declined to answer."""
        _, answer = await self.request("question", self.record.arguments or {}, question)
        return answer.text if answer.verdict == "answer" else None

    def has_requested(self, kind: RequestKind) -> bool:
        return f"{kind}.1" in self.run.history.asked.get(self.path, ())

    async def request(
        self,
        kind: RequestKind,
        arguments: Json,
        message: str = "",
        *,
        number: int | None = None,
        check: Callable[[Answer], object] | None = None,
    ) -> tuple[Request, Answer]:
        """Store a request, unless an earlier entry did, and wait until it is answered.

        `check` may raise `ToolError` to reject an answer, which leaves the request open.
        """
        if self.in_body:
            raise ToolError(
                f"{self.record.tool} cannot pause once its body has begun. Ask from a hook, "
                "before it proceeds."
            )
        run, path, key = self.run, self.path, f"{kind}.{number or self.count(kind)}"
        if key not in run.history.asked.get(path, ()):
            self.save_state()
            request_id = f"r{len(run.history.askings) + 1}"
            request = Request(
                request_id, kind, self.agent.name, self.record.tool, _copy(arguments), path, message
            )
            run.record(Asked(request, key, path=path))
        asking = run.history.asked[path][key]
        while True:
            if asking.answer is None:
                await self.wait(asking.request.id)
                continue
            try:
                if check:
                    check(asking.answer)
                return asking.request, asking.answer
            except ToolError as error:
                run.record(AnswerRejected(asking.request.id, str(error), path=path))

    def _block(self) -> None:
        self._blockers += 1
        if self._blockers == 1:
            self.strand.idle()

    def _unblock(self) -> None:
        self._blockers -= 1
        if not self._blockers:
            self.strand.busy += 1


def _copy(arguments: Json) -> Json:
    copied: Json = decode(encode(arguments))
    return copied
