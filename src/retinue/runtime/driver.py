"""Advancing a session, under its lease, until it is at rest."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

from retinue.errors import ConfigError, StoreError
from retinue.events import (
    Answer,
    Answered,
    MessageQueued,
    Outcome,
    Post,
    Resume,
    Send,
    TurnReopened,
    TurnStarted,
)
from retinue.journal import StoredStatus
from retinue.messages import Reply
from retinue.runtime.agent import Agent
from retinue.runtime.calls import settle
from retinue.runtime.context import Context
from retinue.runtime.records import CallRecord
from retinue.runtime.run import Run, Strand, end_leftovers

GRACE = 2.0
"""Seconds that effects in flight get when the caller's task is cancelled, and that stopped calls
get to clean up."""
WITHDRAWN, CANCELLED = "the user sent a new message", "the user cancelled"


class Driver:
    def __init__(self, run: Run, agent: Agent[Any]) -> None:
        self.run, self._agent = run, agent
        self.task = asyncio.current_task()
        self._length = run.lease.length

    async def advance(self, post: Post | None) -> None:
        """Take the inbox and `post`, and go on."""
        run, lease = self.run, self.run.lease
        try:
            has_news = post and not isinstance(post, Resume)
            if lease.grant.was_paused and not has_news and await lease.release("paused"):
                return
            if isinstance(post, Answer):
                self._check_agent()
            if (turn := run.history.open_turn) and not lease.grant.was_paused:
                run.record(TurnReopened(path=turn.path))
            self._take_mail()
            if isinstance(post, Send) and self._is_new(post) and (left := run.history.open_turn):
                self._make_way(left)
            if post:
                self._deliver(post)
            await self._until_rest()
        except asyncio.CancelledError:
            self.suspend()
            with suppress(TimeoutError, StoreError):
                async with asyncio.timeout(GRACE):
                    await self._until_rest()
            raise
        finally:
            await self._wind_down()

    def suspend(self) -> None:
        """Let the effects in flight finish, start nothing new, and give the lease up."""
        self.run.suspending = True
        self.run.notify()

    async def _until_rest(self) -> None:
        run, lease, history = self.run, self.run.lease, self.run.history
        while lease.held:
            if run.failure:
                raise run.failure
            if run.suspending:
                if not run.effects_in_flight:
                    return
            else:
                self._take_mail()
                self._launch()
                if history.queue and (turn := history.open_turn) and not run.strands[turn].busy:
                    self._make_way(turn)
                    continue
                if not any(strand.busy for strand in run.strands.values()):
                    await lease.release(history.status)
                    continue
            await run.changed()
        if lease.error:
            raise lease.error

    async def _wind_down(self) -> None:
        """Every call that is left is waiting, or safe to abandon: recovery enters it again."""
        run = self.run
        run.suspending = True
        tasks = [strand.task for strand in run.strands.values() if strand.task.cancel()]
        try:
            if tasks := [task for task in (*tasks, *run.stopped) if not task.done()]:
                await asyncio.wait(tasks, timeout=GRACE)
        finally:
            if run.lease.held:
                untouched = run.lease.grant.was_paused and run.lease.length == self._length
                unfinished = (run.history.open_turn or run.history.queue) and not untouched
                with suppress(StoreError):
                    status: StoredStatus = "interrupted" if unfinished else run.history.status
                    await run.lease.release(status, force=True)

    def _take_mail(self) -> None:
        if self.run.lease.mail:
            for post in self.run.lease.take_mail():
                self._deliver(post)

    def _deliver(self, post: Post) -> None:
        run, history = self.run, self.run.history
        if isinstance(post, Answer):
            if request := history.pending.get(post.request):
                run.record(Answered(post, path=request.path))
                run.wake(request.id)
        elif isinstance(post, Send):
            if not self._is_new(post):
                return
            if history.turn and (history.open_turn or history.queue):
                run.record(
                    MessageQueued(post.prompt, post.token, post.media, path=history.turn.path)
                )
            else:
                self._start_turn(post)
        elif isinstance(post, Resume):
            self._reopen()
        else:
            while history.background:
                run.stop(next(iter(history.background.values())), CANCELLED)
            end_leftovers(run.setup.session)
            self._reopen()
            while history.open_turn or history.queue:
                turn = history.open_turn or self._start_turn(next(iter(history.queue.values())))
                run.stop(turn, CANCELLED)

    def _reopen(self) -> None:
        if turn := self.run.history.resumable_turn:
            self.run.record(TurnReopened(path=turn.path))

    def _is_new(self, sent: Send) -> bool:
        return sent.token not in self.run.history.turns and sent.token not in self.run.history.queue

    def _start_turn(self, sent: Send) -> CallRecord:
        path = f"turn.{len(self.run.history.turns) + 1}"
        self.run.record(
            TurnStarted(self._agent.name, sent.prompt, sent.token, sent.media, path=path)
        )
        return self.run.history.calls[path]

    def _launch(self) -> None:
        history = self.run.history
        if history.queue and not history.open_turn:
            self._start_turn(next(iter(history.queue.values())))
        turn = history.open_turn
        if turn and turn not in self.run.strands:
            self._check_agent()
            self.run.start(turn, partial(self._take_turn, turn))

    def _check_agent(self) -> None:
        """Another agent would find none of the open calls' tools, and so would close them all."""
        turn = self.run.history.open_turn
        if turn and turn.tool != self._agent.name:
            raise ConfigError(
                f"Session {self.run.setup.session} is in the middle of a turn of the agent "
                f"{turn.tool!r}, not {self._agent.name!r}. Open it with that agent."
            )

    async def _take_turn(self, turn: CallRecord, strand: Strand) -> None:
        ctx: Context = Context(self.run, strand, turn, self._agent)
        await settle(ctx, self._agent.take_turn(ctx, turn.turn.message.prompt, 0))

    def _make_way(self, turn: CallRecord) -> None:
        """For a new message. A turn that has answered, and only waits on its tasks, is done."""
        history = self.run.history
        last = history.main.messages[-1] if turn.brief else None
        if (
            history.background
            and isinstance(last, Reply)
            and not last.calls
            and not self._agent.output
        ):
            self.run.stop(turn, WITHDRAWN, Outcome(last.text))
        else:
            self.run.stop(turn, WITHDRAWN)
