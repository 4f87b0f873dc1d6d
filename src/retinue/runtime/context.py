"""What a running call holds."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic
from zlib import crc32

from msgspec.json import decode, encode
from typing_extensions import TypeVar

from retinue.errors import ToolError
from retinue.events import Answer, AnswerRejected, Asked, Marked, Request, RequestKind
from retinue.messages import Json, well_formed
from retinue.models import Model
from retinue.runtime.branches import Branch, current_branch
from retinue.runtime.hooks import Chain
from retinue.runtime.records import CallRecord, Thread
from retinue.runtime.run import Run, Strand
from retinue.runtime.state import save_state

if TYPE_CHECKING:
    from retinue.runtime.agent import Agent
    from retinue.runtime.functions import ToolLike

Deps = TypeVar("Deps", default=Any)


class Context(Generic[Deps]):
    """Annotate a tool's parameter with this to be given it. Hooks are always given it."""

    __slots__ = (
        "_blockers", "_branch", "_model", "_parent", "_uses_state", "agent", "depth", "hooks",
        "in_body", "record", "run", "scope", "strand",
    )  # fmt: skip

    def __init__(
        self,
        run: Run,
        strand: Strand,
        record: CallRecord,
        agent: "Agent[Any]",
        above: "Context | None" = None,
    ) -> None:
        self.run, self.strand, self.record, self.agent = run, strand, record, agent
        self.hooks: Chain = above.hooks if above else run.setup.hooks
        self.depth: int = above.depth if above else 0
        self.scope: Mapping[str, Any] = above.scope if above else {}
        """What hooks pass down the tree. Replace it rather than change it."""
        self.in_body = False
        """A leaf's body has begun, and cannot be entered again to go on after a pause."""
        self._model: Model | None = above._model if above else None
        self._parent = above if above and above.strand is strand else None
        self._blockers = 0
        self._branch: Branch | None = None
        self._uses_state = False

    @property
    def model(self) -> Model:
        return self._model or self.run.setup.models.main

    @model.setter
    def model(self, model: Model) -> None:
        self._model = model

    @property
    def branch(self) -> Branch:
        branch = current_branch.get()
        if branch and branch.path == self.path:
            return branch
        if self._parent and self._parent.record is self.record:
            return self._parent.branch
        self._branch = self._branch or Branch(self.path)
        return self._branch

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
        if self.scope.get("flow") == self.path:
            state = self.branch.state
            return self.branch.exchange_state(self.run) if state is None else state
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

    def note(self, key: str, value: str) -> None:
        """Give the thread a mark with a value, in place of any that it had."""
        if self.thread.marks.get(key) != value:
            self.run.record(Marked(key, value, path=self.path))

    def call(
        self, tool: "ToolLike", prompt: str | None = None, /, **arguments: Any
    ) -> Awaitable[Any]:
        """In a flow: the value of a tool or an agent. Raises `CallFailed` if it does not finish."""
        return self.run.setup.call(self, tool, prompt, arguments)

    async def parallel(self, *branches: Awaitable[Any]) -> list[Any]:
        """In a flow: run these side by side. If one raises, that is raised once all have ended."""
        self.save_state()
        label = self.branch.position("call")

        async def follow(number: int, work: Awaitable[Any]) -> Any:
            current_branch.set(Branch(self.path, f"{label}-{number}-"))
            result = await work
            self.save_state()
            return result

        tasks = [follow(number, work) for number, work in enumerate(branches, 1)]
        results = await gather_all(tasks)
        self.save_state()
        return results

    def save_state(self) -> None:
        if self._uses_state:
            save_state(self.run, self.path)
        elif self.scope and self.scope.get("flow") == self.path and self.branch.state is not None:
            self.branch.exchange_state(self.run)

    def child(self, record: CallRecord) -> "Context":
        """The context of a call that this one waits for. It must be closed."""
        if self.record.outcome:  # It was stopped, and caught the cancellation.
            raise asyncio.CancelledError
        self.strand.busy += 1
        self._block()
        return Context(self.run, self.strand, record, self.agent, self)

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
        self.save_state()
        number = self.branch.position(question)
        key = f"{crc32(question.encode(errors='replace')):x}.{number}"
        _, answer = await self.request("question", self.record.arguments or {}, question, key=key)
        self.save_state()
        return answer.text if answer.verdict == "answer" else None

    def has_requested(self, kind: RequestKind) -> bool:
        return f"{kind}.1" in self.run.history.asked.get(self.path, ())

    async def request(
        self,
        kind: RequestKind,
        arguments: Json,
        message: str = "",
        *,
        key: str = "",
        target: str = "",
        grant: tuple[str, ...] = (),
        check: Callable[[Answer], object] | None = None,
    ) -> tuple[Request, Answer]:
        """Store a request, unless an earlier entry did, and wait until it is answered.

        `check` may raise `ToolError` to reject an answer, which leaves the request open.
        """
        if self.in_body:
            raise ToolError(
                f"{self.record.tool} cannot pause once its body has begun. Make it a @flow, "
                "or ask from a hook."
            )
        run, path, key = self.run, self.path, f"{kind}.{key or self.branch.position(kind)}"
        if key not in run.history.asked.get(path, ()):
            if self._uses_state:
                self.save_state()
            request = Request(
                f"r{len(run.history.askings) + 1}",
                kind,
                self.agent.name,
                self.record.tool,
                decode(encode(arguments)),
                path,
                well_formed(message),
                well_formed(target),
                grant,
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


async def gather_all(works: Sequence[Awaitable[Any]]) -> list[Any]:
    """Side by side. A failure does not cancel the others, which may be in mid-effect."""
    results = await asyncio.gather(*works, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
