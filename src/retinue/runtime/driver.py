"""Advancing a session, under its lease, until it is at rest."""

import asyncio
import os
from contextlib import suppress
from functools import partial
from typing import Any

from retinue.errors import ConfigError, StoreError
from retinue.events import (
    Answer,
    Answered,
    Cancel,
    Command,
    MessageQueued,
    Resume,
    Send,
    TurnFinished,
    TurnReopened,
    TurnStarted,
)
from retinue.journal import Snapshot
from retinue.runtime.agent import Agent
from retinue.runtime.frame import Frame
from retinue.runtime.history import History
from retinue.runtime.history.forgetting import forget, old_turns
from retinue.runtime.history.records import CallRecord
from retinue.runtime.history.snapshots import snapshot_of
from retinue.runtime.run import CallGroup, Run, end_leftovers
from retinue.runtime.settling import settle
from retinue.runtime.speaking import free_thread, pass_thread

GRACE = 2.0
"""Seconds that effects in flight get when the caller's task is cancelled, and that stopped calls
get to clean up."""
SNAPSHOT_EVERY = 32
"""Events after which a snapshot is stored, if it leaves a turn out."""
LONG_TURN = 1000
"""Events after which one is also stored, if compaction has dropped most of their calls."""
MOVED_ON, CANCELLED = "the user sent a new message", "the user cancelled"


def check_agent(history: History, agent: str, session: str) -> None:
    """Raise `ConfigError` if an open turn belongs to another agent.

    This agent would find none of the open calls' tools, and so would close them all.
    """
    for turn in history.open_turns:
        if turn.tool != agent:
            raise ConfigError(
                f"Session {session} is in the middle of a turn of the agent {turn.tool!r}, not "
                f"{agent!r}. Open it with that agent, or cancel that turn."
            )


class Driver:
    """Takes a session's posts, starts its turns, and lets the lease go when nothing can go on."""

    def __init__(self, run: Run, agent: Agent[Any]) -> None:
        self.run = run
        self._agent = agent
        self.task = asyncio.current_task()
        self._length = run.lease.length
        self._repeats: dict[str, bool] = {}
        """Whether a forgotten turn has had a message, by the message's token."""

    async def advance(self, post: Command | None) -> None:
        """Deliver the inbox and `post`, then run the session until it is at rest."""
        run = self.run
        lease = self.run.lease
        history = self.run.history
        try:
            has_news = history.is_stalled if isinstance(post, Resume) else post
            if lease.holding.was_paused and not has_news and await lease.release("paused"):
                return
            if history.forgotten:
                await self._find_repeats(post)
            if isinstance(post, Answer) or (isinstance(post, Send) and history.pending):
                check_agent(history, self._agent.name, run.setup.session)
            if lease.holding.was_paused:
                run.resting.update(history.open_turns)
            else:
                self._recover(post)
            self._take_mail()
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

    def _recover(self, post: Command | None) -> None:
        """Reopen the open turns after a crash or a suspend.

        A new message ends a turn that owes nobody anything.
        """
        run = self.run
        history = self.run.history
        moves_on = isinstance(post, Send) and not self._has_had(post)
        if not (run.lease.mail or isinstance(post, Send | Cancel)):
            check_agent(history, self._agent.name, run.setup.session)
        for turn in list(history.open_turns):
            run.record(TurnReopened(path=turn.path))
            if moves_on and not self._is_owed(turn):
                run.stop(turn, MOVED_ON)

    def _is_owed(self, turn: CallRecord) -> bool:
        has_answered = turn.progress and turn.progress.answer
        if turn.turn.has_asked or has_answered or self.run.history.tasks_of(turn):
            return True
        return self._has_effect_open(turn)

    def _has_effect_open(self, record: CallRecord) -> bool:
        below = self.run.history.unfinished_in(record)
        return record.kind == "effect" or any(map(self._has_effect_open, below))

    async def _until_rest(self) -> None:
        run = self.run
        lease = self.run.lease
        history = self.run.history
        while lease.held:
            if run.failure:
                raise run.failure
            if run.suspending:
                if not run.effects_in_flight:
                    return
            elif lease.mail and history.forgotten and await self._find_repeats(None):
                continue
            else:
                self._take_mail()
                self._schedule()
                if not any(group.busy for group in run.groups.values()):
                    self._keep_snapshot()
                    await lease.release(history.status)
                    continue
            await run.changed()
        if lease.error:
            raise lease.error

    async def _wind_down(self) -> None:
        """Cancel the remaining tasks and release the lease.

        Every call that is left is waiting, or safe to abandon: recovery enters it again.
        """
        run = self.run
        run.suspending = True
        tasks = [group.task for group in run.groups.values()]
        for group in run.groups.values():
            group.leave()
        try:
            if tasks := [task for task in (*tasks, *run.stopped) if not task.done()]:
                await asyncio.wait(tasks, timeout=GRACE)
        finally:
            if run.lease.held:
                untouched = run.lease.holding.was_paused and run.lease.length == self._length
                with suppress(StoreError):
                    status = "paused" if untouched else run.history.status_if_stopped
                    await run.lease.release(status, force=True)

    def _keep_snapshot(self) -> None:
        """At rest: forget old turns and store the rest, if that would spare a reader enough."""
        history = self.run.history
        since = history.length - history.snapshot_at
        if since < SNAPSHOT_EVERY:
            return
        # The turns that have ended under this lease stay, since their results are yet to be read.
        turns = old_turns(history, self._length)
        if turns or since >= LONG_TURN + 8 * len(history.calls):
            past = forget(history, turns)
            history.snapshot_at = history.length
            self.run.lease.keep(Snapshot(snapshot_of(history), past))
            self._repeats.clear()

    async def _find_repeats(self, post: Command | None) -> bool:
        """Look the keys of new messages up among the forgotten turns. False if none was new."""
        run = self.run
        has_looked = False
        while sent := next(filter(None, map(self._unchecked, (post, *run.lease.mail))), None):
            self._repeats[sent.token] = bool(await run.reader.find_turn(run.history, sent.token))
            has_looked = True
        return has_looked

    def _unchecked(self, post: Command | None) -> Send | None:
        return post if isinstance(post, Send) and post.token not in self._repeats else None

    def _has_had(self, sent: Send) -> bool:
        return bool(self.run.history.message(sent.token) or self._repeats.get(sent.token))

    def _take_mail(self) -> None:
        if self.run.lease.mail:
            for post in self.run.lease.take_mail():
                self._deliver(post)

    def _deliver(self, post: Command) -> None:
        run = self.run
        history = self.run.history
        if isinstance(post, Answer):
            if request := history.pending.get(post.request):
                run.record(Answered(post, path=request.path))
                run.untaken.add(request.id)
                run.rouse(history.calls[request.path].root)
                run.wake(request.id)
        elif isinstance(post, Send):
            self._take_message(post)
        elif isinstance(post, Resume):
            self._reopen()
        else:
            self._cancel()

    def _take_message(self, sent: Send) -> None:
        history = self.run.history
        if self._has_had(sent):
            return
        for turn in () if history.queue else list(history.resumable):
            # What a person has approved gets another try, since the sender may not know of it.
            if turn.turn.has_asked and turn.status == "failed" and history.unfinished_in(turn):
                self.run.record(TurnReopened(path=turn.path))
                self.run.resting.discard(turn)
        if history.turn and (history.queue or self._has_busy_turn()):
            self._give_up_stalled()
            self.run.record(
                MessageQueued(sent.prompt, sent.token, sent.media, path=history.turn.path)
            )
        else:
            self._start_turn(sent)

    def _cancel(self) -> None:
        run = self.run
        history = self.run.history
        end_leftovers(run.setup.session)
        self._reopen()
        while history.background:
            run.stop(next(iter(history.background.values())), CANCELLED)
        while history.open_turns or history.queue:
            if not history.open_turns:
                self._start_turn(next(iter(history.queue.values())))
            run.stop(history.open_turns[0], CANCELLED)

    def _reopen(self) -> None:
        for turn in list(self.run.history.resumable):
            self.run.record(TurnReopened(path=turn.path))
        self.run.resting.clear()

    def _give_up_stalled(self) -> None:
        for turn in self.run.history.resumable:
            self.run.close_below(turn, MOVED_ON)

    def _start_turn(self, sent: Send) -> None:
        run = self.run
        path = f"turn.{self.run.history.turn_count + 1}"
        self._give_up_stalled()
        free_thread(run)
        salt = os.urandom(6).hex()
        run.record(
            TurnStarted(self._agent.name, sent.prompt, sent.token, sent.media, salt, path=path)
        )
        run.speaker = run.history.calls[path]

    def _has_busy_turn(self) -> bool:
        """Whether a turn can go on. Its background tasks do not hold a new message up."""
        run = self.run
        return bool(run.next_speakers) or any(
            run.groups[turn].busy if turn in run.groups else turn not in run.resting
            for turn in run.history.open_turns
        )

    def _schedule(self) -> None:
        run = self.run
        history = self.run.history
        pass_thread(run)
        self._launch()
        if history.stalls:
            self._end_stalled()
        if history.queue and not self._has_busy_turn() and (message := history.next_message):
            self._start_turn(message)
            self._launch()

    def _launch(self) -> None:
        run = self.run
        history = self.run.history
        for turn in history.open_turns:
            if turn not in run.groups and turn not in run.resting:
                if turn.tool != self._agent.name:
                    check_agent(history, self._agent.name, run.setup.session)
                if history.stall_in(turn):
                    run.record(TurnReopened(path=turn.path))
                run.start(turn, partial(self._take_turn, turn))

    def _end_stalled(self) -> None:
        """Finish each stalled turn as resumable, once the rest of it has come to a stop."""
        run = self.run
        history = self.run.history
        for turn in list(history.open_turns):
            own = [record for record in run.groups if record.root is turn]
            is_going = any(run.groups[record].busy for record in own) or history.pending_in(turn)
            if not is_going and (outcome := history.stall_in(turn)):
                for record in own:
                    run.leave(record)
                if turn in run.next_speakers:
                    run.next_speakers.remove(turn)
                run.record(TurnFinished(outcome, resumable=True, path=turn.path))

    async def _take_turn(self, turn: CallRecord, group: CallGroup) -> None:
        frame: Frame = Frame(self.run, group, turn, self._agent)
        await settle(frame, self._agent.work_on(frame, turn.turn.message.prompt, 0))
