"""An agent's conversation, for features that read it or add to it."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from retinue.errors import ModelError
from retinue.events import Compacted, MessageAdded, Outcome
from retinue.messages import Message, Reply, ToolMessage, UserMessage, as_text, well_formed
from retinue.models import ModelRequest
from retinue.runtime.context import Context
from retinue.runtime.extension import NextRequest, Tool
from retinue.runtime.frame import frame_of
from retinue.runtime.history.records import PINNED, REMARK, CallRecord
from retinue.runtime.model_call import ask_aside
from retinue.runtime.speaking import await_thread, what_it_needs


class Pinned(NamedTuple):
    """Text that stays in a conversation word for word when the rest is summarised."""

    heading: str
    text: str


class Attempt(Struct, frozen=True):
    """How a model request went. A hook may have replied in place of a model that failed."""

    reply: Reply | None
    error: ModelError | None

    def result(self) -> Reply:
        """Return the reply, or raise the error if there is none."""
        if self.reply is None and self.error:
            raise self.error
        return self.reply  # type: ignore[return-value]


class Conversation:
    """The conversation of `ctx.agent`. Whatever changes it is stored at once."""

    __slots__ = ("_frame",)

    def __init__(self, ctx: Context) -> None:
        self._frame = frame_of(ctx)

    @property
    def is_main(self) -> bool:
        """Whether the conversation is with the user, and not with an agent that has delegated."""
        return self._frame.speaking.parent is None

    @property
    def messages(self) -> tuple[Message, ...]:
        return tuple(self._frame.thread.messages)

    @property
    def summarised(self) -> int:
        """How many messages the last summary left, counting itself. Zero if there was none."""
        return self._frame.thread.measured

    @property
    def task(self) -> str | None:
        """The message that the agent is working on. None until it has been given that."""
        return self._frame.speaking.brief

    @property
    def task_place(self) -> int | None:
        """The index in `messages` of the task, or of the summary that has its attachments."""
        messages = self._frame.thread.messages
        task = self.task
        for place in reversed(range(len(messages))):
            if isinstance(messages[place], UserMessage) and messages[place].text == task:
                return place
        media = self._frame.record.turn.message.media
        return 0 if media and messages and messages[0].media == media else None

    @property
    def tools(self) -> Mapping[str, Tool]:
        """The agent's tools by name, with those that it has not yet been offered."""
        return self._frame.agent.toolbox.all

    @property
    def running_tasks(self) -> dict[str, str]:
        """For each unfinished task, by its id: the call and what it waits for, as text."""
        run = self._frame.run
        return {
            task_id: f"{task.tool} {as_text(task.arguments)}. {what_it_needs(run, task, 'It')}"
            for task_id, task in self._frame.thread.tasks.items()
            if not task.outcome
        }

    @property
    def pinned(self) -> list[Pinned]:
        return [Pinned(*pair) for pair in self._frame.thread.slots.get(PINNED, {}).values()]

    def pin(self, key: str, heading: str, text: str) -> None:
        """Keep some text through summaries, in place of any that has this key."""
        self._frame.set_slot(PINNED, key, [well_formed(heading), well_formed(text)])

    def remark(self, text: str) -> None:
        """Have the agent's caller told this if the agent is cut short."""
        self._frame.set_slot(REMARK, "", well_formed(text))

    def tell(self, text: str) -> None:
        """In a turn hook: add a message, to which the agent replies if the hook proceeds again."""
        self._check_between_steps()
        self._frame.store(MessageAdded(well_formed(text), "notice", path=self._frame.speaking.path))

    def summarise(self, count: int, summary: str) -> None:
        """Put a summary in place of the first messages. It keeps the task's attachments."""
        self._check_between_steps()
        rest = self.messages[count:]
        if not 0 < count <= len(self.messages) or (rest and isinstance(rest[0], ToolMessage)):
            raise ValueError(
                f"A summary cannot end after {count} messages. Keep results with calls."
            )
        frame = self._frame
        place = self.task_place
        has_media = place is not None and place < count and bool(self.messages[place].media)
        frame.store(Compacted(count, well_formed(summary), has_media, path=frame.speaking.path))

    async def take(self) -> None:
        """In a turn hook: wait until no other turn adds to the thread, and load its attachments."""
        await await_thread(self._frame)
        await self._frame.run.load_media(self._frame.thread)

    async def ask_aside(self, request: ModelRequest) -> Reply:
        """Ask the agent's model something outside the conversation. It counts towards limits."""
        return await ask_aside(self._frame, request)

    async def attempt(self, request: ModelRequest, proceed: NextRequest) -> Attempt:
        """In a model hook: proceed, and learn of a failure even if a later hook has covered it."""
        frame = self._frame
        frame.refusal = None
        try:
            return Attempt(await proceed(frame, request), frame.refusal)
        except ModelError as error:
            return Attempt(None, error)

    async def outcome_of(self, path: str) -> Outcome | None:
        """Return the whole outcome of a call made from this conversation, in however old a turn."""
        run = self._frame.run
        call = await self._own_call(path)
        return await run.outcome_of(call) if call and call.outcome else None

    async def _own_call(self, path: str) -> CallRecord | None:
        run = self._frame.run
        history = run.history
        if path not in history.calls and history.forgotten:
            await run.lease.commit()
            call = await run.reader.past_call(history, path)
            if call is None or call.parent is None:
                return None
            if self.is_main:
                return call if call.parent.nearest_agent().parent is None else None
            history = await run.reader.replay()  # Only that shows which tasks shared a thread.
        call = history.calls.get(path)
        thread = history.calls[self._frame.speaking.path].thread
        return call if call and call.parent and call.parent.nearest_thread() is thread else None

    def _check_between_steps(self) -> None:
        """Refuse a change that would part a call from its result, or cross another turn."""
        frame = self._frame
        if frame.progress.unanswered or (self.is_main and frame.run.speaker is not frame.speaking):
            raise RuntimeError(
                "The conversation cannot change while its calls run, or while another turn has "
                "it. Change it from a model hook, or from a turn hook after `await take()`."
            )
