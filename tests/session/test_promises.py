"""A stateful property test: random operations on one session, and the promises after each.

`RETINUE_SOAK=600 pytest tests/session/test_promises.py` goes on with fresh seeds for that long.
"""

import asyncio
import copy
import itertools
import os
import random
import time
from collections import Counter
from contextlib import contextmanager, nullcontext

import pytest
from msgspec.structs import replace
from support.shop import DEEDS, ROUTES, Tally, World, team

from retinue import Limits, Session, Store, events
from retinue.errors import KeyReused, RequestError, StoreError, UnknownSession
from retinue.journal.codec import encode
from retinue.runtime.history import History
from retinue.runtime.history.forgetting import forget
from retinue.runtime.history.snapshots import restored, snapshot_of

pytestmark = pytest.mark.usefixtures("each_store")
TRIALS, STEPS = 8, 25
FIRST_SEED = int(os.environ.get("RETINUE_SEED", 0))
SOAK = float(os.environ.get("RETINUE_SOAK", 0))


class Trial:
    """One session, the people who use it, and what they have said."""

    def __init__(self, seed):
        self.chance, self.id, self.store = random.Random(seed), f"s{seed}", Store()
        self.kind = "flow" if seed % 4 == 3 else "agent"
        self.world = World(random.Random(seed))
        self.limits = Limits()
        self.session = self.open()
        self.numbers = itertools.count(1)
        self.accepted = {}
        """The prompts of the messages whose `send` has returned, by key."""
        self.approvals, self.repeats = Counter(), Counter()
        self.cancels = 0
        self.log = []

    def open(self):
        agent = team(self.world, self.kind)
        return Session(agent, id=self.id, store=self.store, hooks=[Tally()], limits=self.limits)

    async def run(self):
        await self.send(self.session)
        for _ in range(STEPS):
            await self.step()
            await self.check()

    async def step(self):
        chance = self.chance
        self.world.down = set(chance.sample(["root", "expert", "clerk", "writer"], 2))
        if chance.random() < 0.75:
            self.world.down.clear()
        if chance.random() < 0.3:
            self.limits = Limits(requests=chance.choice([2, 4, 500, 500]))
            self.session = self.open()
        self.log.append(f"-- down: {sorted(self.world.down)}, requests: {self.limits.requests}")
        usual = [self.send] * 5 + [self.settle] * 6 + [self.resume] * 2 + [self.chat] * 2
        rare = [self.cancel, self.suspend, self.send_again, self.compact]
        if chance.random() < 0.08:
            return await self.attempt(self.order_again, self.session)
        actions = [chance.choice(usual), *chance.choices(usual + rare * 2, k=chance.randrange(3))]
        with self.crashing(chance.randrange(8)) if chance.random() < 0.25 else nullcontext():
            await asyncio.gather(*(self.soon(action, n) for n, action in enumerate(actions)))

    async def soon(self, action, place):
        is_elsewhere = place and action != self.suspend and self.chance.random() < 0.3
        await asyncio.sleep(place and self.chance.random() * 0.01)
        await self.attempt(action, self.open() if is_elsewhere else self.session)

    async def attempt(self, action, session):
        self.log.append(action.__name__)
        try:
            await action(session)
        except RequestError as error:
            self.log.append(f"refused: {error}")
        except StoreError as error:
            assert str(error) == "crash"

    @contextmanager
    def crashing(self, commits):
        """The process dies after that many commits."""
        journal, count = self.store.journal, itertools.count()
        write = journal.write
        self.log.append(f"crash after {commits}")

        async def dying(writes, sync):
            if any(one.session == self.id for one in writes) and next(count) >= commits:
                self.world.refused.clear()  # A refusal that is not stored is no refusal.
                raise StoreError("crash")
            return await write(writes, sync)

        journal.write = dying
        try:
            yield
        finally:
            del journal.write
            self.world.refused.clear()

    async def say(self, session, prompt):
        key = next(self.numbers)
        self.log.append(f"  {prompt} #{key}")
        text = prompt if prompt == "/compact" else f"{prompt} #{key}"
        await session.send(text, key=key)
        self.accepted[key] = text

    async def send(self, session):
        route, deed = self.chance.choice(ROUTES), self.chance.choice(DEEDS)
        await self.say(session, f"{route} {deed} o{next(self.numbers)}")

    async def chat(self, session):
        await self.say(session, self.chance.choice(["any news?", "never mind"]))

    async def compact(self, session):
        await self.say(session, "/compact")

    async def send_again(self, session):
        key, prompt = self.chance.choice(list(self.accepted.items()))
        await session.send(prompt, key=key)
        with pytest.raises(KeyReused):
            await session.send("another message", key=key)

    async def order_again(self, session):
        """Ask, by another route, for an effect that waits."""
        stored = await session.events()
        queued = {e.token for e in stored if isinstance(e, events.MessageQueued)}
        queued -= {e.token for e in stored if isinstance(e, events.TurnStarted)}
        is_calm = (await self.store.info(self.id)).status == "paused" and not queued
        waiting = [one for one in await session.pending() if one.kind != "question"]
        is_calm = is_calm and not (await session.result()).error
        if is_calm and waiting and waiting[0].arguments.get("price", 100) == 100:
            route = self.chance.choice(["direct", "clerk"])
            await self.say(session, f"{route} {waiting[0].tool} {waiting[0].arguments['order']}")
            # If it were acted on later, it would be a new order.
            self.world.begun.add(("root", str(max(self.accepted))))

    async def settle(self, session):
        if not (pending := await session.pending()):
            return await session.resume()
        request, roll = self.chance.choice(pending), self.chance.random()
        self.log.append(f"  {request.id} {request.kind} {request.path} {roll:.2f}")
        if roll < 0.15:
            await session.deny(request.id, "no")
        elif request.kind == "question":
            await session.answer(request.id, "home")
        elif request.kind == "unknown-outcome" and roll < 0.6:
            await session.answer(request.id, '{"order": "by hand"}')
        else:
            said = self.approvals if request.kind == "approval" else self.repeats
            said[request.tool, request.arguments["order"]] += 1
            if request.kind == "approval" and roll > 0.7:
                request.arguments["price"] = self.chance.choice([50, 9000, True])
            edited = request.arguments if request.kind == "approval" else None
            await session.approve(request.id, edited)

    async def resume(self, session):
        await session.resume()

    async def suspend(self, session):
        await session.suspend()

    async def cancel(self, session):
        self.cancels += 1
        await session.cancel()

    async def check(self):
        stored = await self.session.events()
        self.check_effects(self.world)
        await self.check_requests(stored)
        await self.check_fold(stored)
        await self.check_reading(stored)
        await self.check_way_on(stored)

    def check_effects(self, world):
        assert not world.faults
        for (name, order), runs in world.ran.items():
            first = self.approvals[name, order] if name == "pay" else 1
            assert runs <= min(first, 1) + self.repeats[name, order], (name, order)
        assert set(world.prices) <= {50, 100, 110}

    async def check_requests(self, stored):
        """A request is open, or was answered, cancelled, or withdrawn by the agent."""
        unanswered, stopping = {}, set()
        for event in stored:
            match event:
                case events.Asked(request=request):
                    unanswered[request.id] = request
                case events.Answered(answer=answer):
                    unanswered[answer.request] = None
                case events.AnswerRejected():
                    asked = (e.request for e in stored if isinstance(e, events.Asked))
                    unanswered[event.request] = next(r for r in asked if r.id == event.request)
                case events.CallStarted(tool="TaskStop"):
                    stopping.add(event.path)
                case events.CallFinished() if event.path in stopping:
                    stopping.remove(event.path)
                case events.CallFinished(outcome=outcome):
                    for request in filter(None, list(unanswered.values())):
                        if request.path == event.path:
                            is_cancel = self.cancels and "the user cancelled" in outcome.note
                            is_meant = stopping and request.kind != "unknown-outcome"
                            assert is_cancel or is_meant, (request, outcome)
                            unanswered[request.id] = None
        still_open = {request.id for request in unanswered.values() if request}
        assert still_open == {request.id for request in await self.session.pending()}

    async def check_fold(self, stored):
        for history in (await self.session._runner.read(), await self.store.reader(self.id).open()):
            fresh = History()
            fresh.extend(stored)
            forget(fresh, [turn for key, turn in fresh.turns.items() if key not in history.turns])
            fresh.snapshot_at = history.snapshot_at
            again = restored(snapshot_of(history))
            assert spelt_out(again) == spelt_out(history)
            forget(again, [])  # Any old task that it has read back.
            assert spelt_out(again) == spelt_out(fresh)
        assert await self.session.result() == await self.open().result()

    async def check_reading(self, stored):
        begun = [e for e in stored if isinstance(e, events.TurnStarted)]
        assert len({event.token for event in begun}) == len(begun)
        queued = [e for e in stored if isinstance(e, events.MessageQueued)]
        posted = [p for p in await self.store.journal.posts(self.id) if isinstance(p, events.Send)]
        prompts = {one.token: one.prompt for one in (*posted, *queued, *begun)}
        assert all(prompts[str(key)] == prompt for key, prompt in self.accepted.items())
        check_state(await self.session.state(), stored)

    async def check_way_on(self, stored):
        """On a copy, an operator who does no more than resume and answer brings it to its end."""
        world, info = copy.deepcopy(self.world), await self.store.info(self.id)
        world.down, world.calm = set(), True
        spare = Store(":memory:")
        status = "paused" if info.status == "paused" else "interrupted"
        posts = await self.store.journal.posts(self.id)
        bodies = list(map(encode, stored))
        await spare.journal.restore(replace(info, status=status), bodies, {}, posts)
        try:
            session = Session(team(world, self.kind), id=self.id, store=spare, hooks=[Tally()])
            result = await see_through(session, await session.resume())
            assert "503" not in result.error and "limit: requests" not in result.error
            assert (await see_through(session, await session.send("Thanks"))).status == "done"
            check_state(await session.state(), await session.events())
            assert not world.faults
            for key, runs in world.ran.items():
                assert runs <= 1 + self.repeats[key], key
        except AssertionError:
            print("On the copy:", *await spare.events(self.id, after=len(stored)), sep="\n")
            raise
        finally:
            await spare.delete(self.id)


async def see_through(session, result):
    for _ in range(100):
        if not result.pending:
            assert result.status != "paused"
            return result
        request = result.pending[0]
        if request.kind == "approval":
            result = await session.approve(request.id)
        else:
            result = await session.answer(request.id, '{"order": "by hand"}')
    raise AssertionError("It asks without end.")


def check_state(state, stored):
    """Each call's change is there once, or not yet."""
    paths, notes = state.get("paths", []), [path for path, _ in state.get("notes", [])]
    for listed in (paths, notes, state.get("carts", [])):
        assert len(listed) == len(set(listed))
    assert state.get("calls", 0) == len(paths)
    assert "SECRET" not in state.get("answer", "")
    for event in stored:
        if isinstance(event, events.CallStarted) and event.tool == "pay":
            assert event.path in paths
        elif isinstance(event, events.CallFinished) and event.tool == "note":
            assert event.path in notes or event.outcome.status != "done"


def spelt_out(history):
    """A history as plain data. Each call is written once, and elsewhere stands as its path."""

    def plain(value, in_full=False):
        if isinstance(value, dict):
            return [(plain(key), plain(item)) for key, item in value.items()]
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if not (fields := getattr(value, "__dataclass_fields__", None)):
            return value
        if "path" in fields and not in_full:
            return value.path
        return {name: plain(getattr(value, name)) for name in fields}

    return plain(vars(history)), [plain(record, True) for record in history.calls.values()]


async def run_trial(seed):
    trial = Trial(seed)
    try:
        async with asyncio.timeout(100):
            await trial.run()
    except BaseException:
        print(f"Seed {seed}", *trial.log, sep="\n")
        try:
            print(*await trial.session.events(), sep="\n")
        except UnknownSession:
            print("Nothing was stored.")
        raise
    await trial.store.delete(trial.id)


@pytest.mark.timeout(SOAK + 300)
async def test_the_promises_hold_through_any_mix_of_operations(monkeypatch):
    monkeypatch.setattr("retinue.runtime.driver.SNAPSHOT_EVERY", 1)
    monkeypatch.setattr("retinue.runtime.driver.LONG_TURN", -(10**6))
    monkeypatch.setattr("retinue.runtime.history.forgetting.RECENT", 1)
    end = time.monotonic() + SOAK
    for count in itertools.count(1):
        await run_trial(FIRST_SEED + count)
        if count >= TRIALS and time.monotonic() > end:
            break
    print(f"{count} sessions of {STEPS} steps, after seed {FIRST_SEED}")
