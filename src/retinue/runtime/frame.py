"""One entry of a call, as the scheduler sees it."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, Literal
from zlib import crc32

from msgspec.structs import replace

from retinue.errors import ModelError, ToolError
from retinue.events import (
    Answer,
    Answered,
    Asked,
    Event,
    Outcome,
    Request,
    RequestKind,
    SlotSet,
    Spent,
)
from retinue.messages import Json, Reply, json_copy, well_formed
from retinue.models import Model
from retinue.runtime.branches import Branch, FlowState, current_branch
from retinue.runtime.chain import Chain
from retinue.runtime.context import Context
from retinue.runtime.extension import Hook, Tool
from retinue.runtime.history.records import CallRecord, Progress, Thread
from retinue.runtime.limits import Limits
from retinue.runtime.replay import Replay
from retinue.runtime.run import Activity, CallGroup, Run, Stalled
from retinue.runtime.speaker import Speaker
from retinue.runtime.state.copies import author_for
from retinue.runtime.state.shared import Author, current_author
from retinue.runtime.toolbox import Toolbox

Stage = tuple[str, Author | None]


class Frame(Activity, Context[Any]):
    """A running call's `Context`, with the parts that only the runtime and its guards use."""

    __slots__ = (
        "_author", "_branch", "_model", "_parent", "_stage", "agent", "answer", "depth", "edit",
        "has_paid", "hooks", "in_body", "in_flight", "in_flow", "inherited", "is_unknown", "record",
        "refusal", "replies", "run", "speakers", "speaking", "supplied", "tool",
    )  # fmt: skip

    agent: Speaker

    def __init__(
        self,
        run: Run,
        group: CallGroup,
        record: CallRecord,
        agent: Speaker,
        above: Frame | None = None,
    ) -> None:
        self._parent = above if above and above.group is group else None
        Activity.__init__(self, group, self._parent and self._parent._activity())
        self.run = run
        self.record = record
        self.agent = agent
        self.hooks: Chain = above.hooks if above else run.setup.hooks
        self.depth: int = above.depth if above else 0
        self.inherited: Mapping[object, dict[str, Any]] = above.inherited if above else {}
        """The values of the slots that reach the calls below. It is replaced, never changed."""
        self.speaking: CallRecord = above.speaking if above else record
        """The call of `agent`."""
        self.speakers: Collection[str] = above.speakers if above and above.record is record else ()
        """The agents that may be handed the conversation.

        It is set only while one that can be handed over is being held.
        """
        self.tool: Tool | None = None
        """The tool that was called, as it was before any hook."""
        self.in_flow = False
        """Whether a flow's own code is running, and so works on a copy of the state."""
        self.in_body = False
        """Whether a leaf's body has begun. It cannot be entered again to go on after a pause."""
        self.is_unknown = False
        """Whether that body ended without showing if it took effect."""
        self.supplied: Outcome | None = None
        """What the operator has said of an effect whose outcome was unknown."""
        self.edit: Answer | None = None
        """The approval whose edited arguments are passing the hooks."""
        self.answer: Outcome | None = None
        """What the agent answered, before any turn hook saw it."""
        self.replies: tuple[Reply, ...] = ()
        """Replies that the model has given to hooks, and whose usage is not yet stored."""
        self.in_flight: tuple[object, ...] = ()
        """A token for each of its requests that has no reply yet."""
        self.has_paid = False
        """Whether the model has been asked for the reply that is being made."""
        self.refusal: ModelError | None = None
        """How its last request failed, though a hook may have answered in the model's place."""
        self._model: Model | None = above._model if above else None
        self._branch: Branch | None = None
        self._stage = ""
        self._author: Author | None = None

    @property
    def model(self) -> Model:
        return self._model or self.run.setup.models.main

    @model.setter
    def model(self, model: Model) -> None:
        self._model = model

    @property
    def branch(self) -> Branch:
        branch = current_branch.get()
        if branch and branch.record is self.record:
            return branch
        if self._parent and self._parent.record is self.record:
            return self._parent.branch
        self._branch = self._branch or Branch(self.record, Replay(self.run, self.record))
        return self._branch

    @property
    def path(self) -> str:
        return self.record.path

    @property
    def session(self) -> str:
        return self.run.setup.session

    @property
    def idempotency_key(self) -> str:
        return "/".join(filter(None, [self.session, self.record.turn.salt, self.path]))

    @property
    def deps(self) -> Any:
        return self.run.setup.deps

    @property
    def limits(self) -> Limits:
        return self.run.setup.limits

    @property
    def state(self) -> Json:
        if self.in_flow:
            branch = self.branch
            if branch.state is None:
                self.refuse_if_stopped()
                branch.state = FlowState(self.run, branch)
            return branch.state.values
        state = self.run.state
        is_repeat = self.edit is None
        with state.lock:
            if self._author is None:
                self._author = author_for(state, self.record, self._stage, is_repeat=is_repeat)
        return self._author.values()

    @property
    def thread(self) -> Thread:
        """The conversation of `agent`."""
        assert self.speaking.thread
        return self.speaking.thread

    @property
    def progress(self) -> Progress:
        """How far `agent` has got with its task."""
        return self.speaking.progress or self.run.history.progress_of(self.speaking)

    @property
    def toolbox(self) -> Toolbox:
        """The tools that `agent` is offered at this point."""
        return self.agent.toolbox.given(self.thread.slots, self.hooks.tools)

    def set_slot(
        self,
        slot: str,
        key: str,
        value: Any,
        scope: Literal["conversation", "turn"] = "conversation",
    ) -> None:
        """Store a value for the conversation of `agent`, or for the turn."""
        record = self.record
        if scope == "conversation" and record.thread and record is not self.speaking:
            record = self.speaking  # This call is a sub-agent's, with a conversation of its own.
        slots = record.turn.slots if scope == "turn" else self.thread.slots
        if key not in slots.get(slot, ()) or slots[slot][key] != value:
            self.store(SlotSet(slot, key, value, scope, path=record.path))

    def store(self, event: Event) -> None:
        """Record an event for users' code, which may be in a thread, or may have been stopped."""
        if threading.get_ident() == self.run.thread:
            self.refuse_if_stopped()
            return self.run.record(event)

        async def on_loop() -> None:
            self.store(event)

        asyncio.run_coroutine_threadsafe(on_loop(), self.run.loop).result()

    def call(self, tool: Any, prompt: str | None = None, /, **arguments: Any) -> Awaitable[Any]:
        return self.run.setup.call(self, tool, prompt, arguments)

    async def parallel(self, *branches: Awaitable[Any]) -> list[Any]:
        self.save_state()
        trunk = self.branch
        waiter = self._activity()
        label = trunk.position("call")

        async def follow(number: int, work: Awaitable[Any], activity: Activity) -> Any:
            branch = Branch(self.record, trunk.replay, f"{label}-{number}-", activity)
            current_branch.set(branch)
            try:
                return await self.run_branch(work)
            finally:
                trunk.stalled += branch.stalled
                activity.close()

        try:
            trunk.replay.begin_branches(label, len(branches))
            lines = [
                follow(n, work, Activity(self.group, waiter)) for n, work in enumerate(branches, 1)
            ]
            results = await gather_all(lines)
        finally:
            for work in branches:  # One that was cancelled before it began would be warned of.
                if inspect.iscoroutine(work):
                    work.close()
        self.save_state()
        return results

    async def run_branch[T](self, work: Awaitable[T]) -> T:
        """Await a flow's body or one of its branches, and keep its state however it ends."""
        branch = self.branch
        try:
            result = await work
            branch.replay.end_branch(branch.label, has_failed=False)
            self.save_state()
            return result
        except Exception:
            branch.replay.end_branch(branch.label, has_failed=True)
            if branch.state and branch.stalled and not self.is_stopped:
                branch.state.store_changes()  # Without giving up the call, so it can resume.
            elif branch.state:
                self.save_state()
            raise
        finally:
            if branch.state:
                branch.state.close()

    def save_state(self) -> None:
        """Store this code's changes to the state. In a flow, it also takes in the others'."""
        self.checkpoint(is_repeat=False)
        self.save_flow_state()

    def save_flow_state(self) -> None:
        if self.in_flow:
            self.refuse_if_stopped()
            branch = self.branch
            branch.give_up_stalled(self.run)
            if branch.state:
                branch.state.exchange()

    def begin_stage(self, stage: str) -> Stage:
        """Name the code that runs next, if it runs again on resume. Returns the stage before."""
        earlier = self._stage, self._author
        self.return_to((stage, None))
        return earlier

    def return_to(self, stage: Stage) -> None:
        self._stage, self._author = stage
        if current_author.get() is not self._author:
            current_author.set(self._author)

    def take_back_state(self) -> None:
        """Undo this stage's changes so far: an earlier entry stored them, or they are void."""
        if self._author:
            self._author.take_back()

    def checkpoint(self, *, is_repeat: bool) -> None:
        """Mark a point at which something is stored, or at which an earlier entry stored it."""
        if self._author and not self.is_stopped:
            if is_repeat:
                self.take_back_state()
            self._author.save()
            current_author.set(self._author)  # A call that it has made may have replaced it.

    def pass_again(self, seq: int) -> None:
        """Mark a point that an earlier entry stored, as the event with this number.

        If that entry went on to change the state, this code is not yet done repeating it.
        """
        changes = (self.record.changes or {}).get(self._stage)
        if not (changes and changes[-1].seq > seq):
            self.checkpoint(is_repeat=True)

    def commit(self, *, sync: bool = False) -> Awaitable[None]:
        """Store what has been recorded. With `sync`, it also survives a power cut."""
        alone = self.group.busy == 1 and len(self.run.groups) == 1
        return self.run.lease.commit(sync=sync, alone=alone)

    def store_usage(self) -> None:
        """Count the replies that hooks have been given, and that no event has counted yet."""
        replies = self.replies
        self.replies = ()
        for reply in replies:
            self.run.uncounted[self.record.turn] -= 1
            self.run.record(Spent(self.agent.name, reply.model, reply.usage, path=self.path))

    @property
    def is_stopped(self) -> bool:
        return self.group.is_left or self.record.outcome is not None

    def refuse_if_stopped(self) -> None:
        """Raise `CancelledError` if the call has been stopped.

        Code that has caught its cancellation, or cleans up after it, may start nothing.
        """
        if self.is_stopped:
            raise asyncio.CancelledError

    def child(self, record: CallRecord) -> Frame:
        """Make the frame of a call that this one waits for. It must be closed."""
        self.refuse_if_stopped()
        return Frame(self.run, self.group, record, self.agent, self)

    async def wait(self, key: str) -> None:
        """Wait for a request's answer or a call's end, without keeping the session from rest."""
        woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        activity = self._activity()

        def wake() -> None:
            if not woken.done():
                activity.unblock()
                woken.set_result(None)

        self.run.sleep_until(key, wake)
        activity.block()
        try:
            await woken
        finally:
            if woken.cancelled():
                activity.unblock()

    async def ask(self, question: str) -> str | None:
        if not isinstance(question, str):
            raise TypeError(f"A question is text, not {type(question).__name__}.")
        self.save_flow_state()
        number = self.branch.position(question)
        key = f"{crc32(question.encode(errors='replace')):x}.{number}"
        _, answer = await self.request("question", self.record.arguments or {}, question, key=key)
        self.save_state()
        return answer.text if answer.verdict == "answer" else None

    def restart(self) -> None:
        """Forget this entry's positions, since the call's hooks are about to run again."""
        self._branch = None

    def has_requested(self, kind: RequestKind, key: str = "1") -> bool:
        asked = self.run.history.asked.get(self.record.path)
        return asked is not None and self._request_key(kind, key) in asked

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
        self.refuse_if_stopped()
        run = self.run
        path = self.path
        key = self._request_key(kind, key or self.branch.position(kind))
        earlier = run.history.asked.get(path, {}).get(key)
        self.branch.give_up_stalled(run)
        if earlier:
            self.pass_again(earlier.began)
        else:
            self.checkpoint(is_repeat=False)
        self.store_usage()
        if not earlier:
            request = Request(
                f"r{run.history.request_count + 1}",
                kind,
                self.agent.name,
                self.record.tool,
                arguments,
                path,
                well_formed(message),
                well_formed(target),
                grant,
            )
            run.record(Asked(request, key, path=path))
            if kind == "question" and any(hook.unattended for hook in self.hooks.of(Hook)):
                run.record(Answered(Answer("", request.id, "deny"), path=path))
        asking = run.history.asked[path][key]
        while True:
            if asking.answer is None:
                await self.wait(asking.request.id)
                continue
            try:
                if check:
                    check(asking.answer)
            except ToolError as error:
                run.reject(asking.request.id, str(error))
            else:
                run.untaken.discard(asking.request.id)
                shown = replace(asking.request, arguments=json_copy(asking.request.arguments))
                return shown, asking.answer

    def _request_key(self, kind: RequestKind, key: str) -> str:
        """Return the key under which a request is stored.

        It includes any edit's token, so edited arguments are asked about anew, as a new call's
        would be.
        """
        return f"{kind}.{key}.{self.edit.token}" if self.edit else f"{kind}.{key}"

    def _activity(self) -> Activity:
        branch = current_branch.get()
        if branch and branch.activity and branch.record is self.record:
            return branch.activity
        return self


def frame_of(ctx: Context) -> Frame:
    """Return a context as its `Frame`, for the features that are part of the scheduler."""
    return ctx  # type: ignore[return-value]


async def gather_all(works: Sequence[Awaitable[Any]]) -> list[Any]:
    """Await these concurrently.

    A failure does not cancel the others, which may be in mid-effect.
    """
    results = await asyncio.gather(*works, return_exceptions=True)
    failures = [result for result in results if isinstance(result, BaseException)]
    if failures:  # A stall is raised only if nothing worse has happened.
        raise next((error for error in failures if not isinstance(error, Stalled)), failures[0])
    return results
