"""Advancing a session, under its lease, until it is at rest."""

import asyncio
from contextlib import suppress
from typing import Any

from retinue.errors import ConfigError, StoreError
from retinue.events import (
    Answer,
    Answered,
    MessageQueued,
    Post,
    Send,
    TurnReopened,
    TurnStarted,
)
from retinue.journal import StoredStatus
from retinue.runtime.agent import Agent
from retinue.runtime.calls import settle
from retinue.runtime.context import Context, Strand
from retinue.runtime.history import CallRecord
from retinue.runtime.run import Run

GRACE = 2.0
"""Seconds that effects in flight get when the caller's task is cancelled, and that stopped calls
get to clean up."""
WITHDRAWN = "the user sent a new message"


class Driver:
    def __init__(self, run: Run, agent: Agent[Any]) -> None:
        self.run, self._agent = run, agent
        self._strands: dict[CallRecord, tuple[Strand, asyncio.Task[None]]] = {}
        self._stopped: list[asyncio.Task[None]] = []
        self._failure: BaseException | None = None
        self._length = run.lease.length

    async def advance(self, post: Post | None, *, retry: bool) -> None:
        """Take the inbox and `post`, and go on. With `retry`, a resumable end is not final."""
        run, lease = self.run, self.run.lease
        try:
            if lease.grant.was_paused and not post and await lease.release("paused"):
                return
            if isinstance(post, Answer):
                self._check_agent()
            turn = run.history.turn
            if retry and turn and turn.outcome and turn.turn.resumable:
                run.record(TurnReopened(path=turn.path))
            self._take_mail()
            if isinstance(post, Send) and (left := run.history.open_turn):
                self._stop(left, WITHDRAWN)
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
            if self._failure:
                raise self._failure
            if run.suspending:
                if not run.effects_in_flight:
                    return
            else:
                self._take_mail()
                self._launch()
                if not any(strand.busy for strand, _ in self._strands.values()):
                    if history.queue and history.open_turn:
                        self._stop(history.open_turn, WITHDRAWN)
                    else:
                        await lease.release(history.status)
                    continue
            await run.changed()
        if lease.error:
            raise lease.error

    async def _wind_down(self) -> None:
        """Every call that is left is waiting, or safe to abandon: recovery enters it again."""
        run = self.run
        run.suspending = True
        tasks = [task for _, task in self._strands.values() if task.cancel()]
        try:
            if tasks := [task for task in (*tasks, *self._stopped) if not task.done()]:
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
            if history.turn and (history.open_turn or history.queue):
                run.record(MessageQueued(post.prompt, post.token, path=history.turn.path))
            else:
                self._start_turn(post.token, post.prompt)
        else:
            while history.open_turn or history.queue:
                turn = history.open_turn or self._start_turn(*next(iter(history.queue.items())))
                self._stop(turn, "the user cancelled")

    def _start_turn(self, token: str, prompt: str) -> CallRecord:
        path = f"turn.{len(self.run.history.turns) + 1}"
        self.run.record(TurnStarted(self._agent.name, prompt, token, path=path))
        return self.run.history.calls[path]

    def _launch(self) -> None:
        history = self.run.history
        if history.queue and not history.open_turn:
            self._start_turn(*next(iter(history.queue.items())))
        turn = history.open_turn
        if turn and turn not in self._strands:
            self._check_agent()
            strand, setup = Strand(self.run), self.run.setup
            ctx = Context(self.run, strand, turn, self._agent, setup.models.main, setup.hooks)
            self._strands[turn] = strand, asyncio.create_task(self._take_turn(ctx))

    def _check_agent(self) -> None:
        """Another agent would find none of the open calls' tools, and so would close them all."""
        turn = self.run.history.open_turn
        if turn and turn.tool != self._agent.name:
            raise ConfigError(
                f"Session {self.run.setup.session} is in the middle of a turn of the agent "
                f"{turn.tool!r}, not {self._agent.name!r}. Open it with that agent."
            )

    async def _take_turn(self, ctx: Context) -> None:
        try:
            await settle(ctx, self._agent.take_turn(ctx, ctx.record.turn.prompt, 0))
        except BaseException as error:
            if ctx.record in self._strands and not self.run.suspending:
                self._failure = error
        finally:
            self._strands.pop(ctx.record, None)
            self.run.notify()

    def _stop(self, record: CallRecord, why: str) -> None:
        if record in self._strands:
            _, task = self._strands.pop(record)
            task.cancel()
            self._stopped.append(task)
        self.run.close(record, why)
