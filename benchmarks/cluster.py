"""The pool, on PostgreSQL and Temporal's development server: `make bench-cluster`."""

import argparse
import asyncio
import os
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import psycopg
import services
from retinue import Agent, Cluster, Session, Store
from retinue.events import TurnReopened

from run import ENV, HERE, model_server, venv

PEER = ["pydantic-ai-slim[openai,temporal]"]


def stat(pid: int) -> tuple[float, float]:
    """CPU seconds, with those of its children, and resident MB."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    own = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    return own + sum(stat(int(child))[0] for child in children), int(fields[21]) * 4096 / 1e6


class Bench:
    def __init__(self, postgres: services.Postgres, temporal: services.Temporal, url: str) -> None:
        self.postgres, self.temporal, self.url = postgres, temporal, url

    @contextmanager
    def pool(self, count: int, *flags: object) -> Iterator[list[subprocess.Popen]]:
        self.store = self.postgres.new_database()
        self.cluster = Cluster(self.store.rpartition("/")[2], self.temporal.address)
        flags += ("--queue", self.cluster.queue, "--temporal", self.temporal.address)
        env = ENV | {"BENCH_MODEL_URL": self.url, "RETINUE_STORE": self.store, "PYTHONPATH": HERE}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with ExitStack() as stack:
            start = (services.worker(HERE / "pool", *flags, env=env, **quiet) for _ in range(count))
            yield [stack.enter_context(one) for one in start]

    def session(self, agent: str = "main", id: str | None = None) -> Session:
        return Session(Agent(agent), id=id, store=self.store, cluster=self.cluster)

    async def many(
        self, count: int, work: Callable[[int], Awaitable[None]], at_once: int = 50
    ) -> float:
        numbers, start = iter(range(count)), time.monotonic()

        async def client() -> None:
            for number in numbers:
                await work(number)

        await asyncio.gather(*(client() for _ in range(at_once)))
        return time.monotonic() - start

    async def loop(self, turns: int) -> None:
        assert (await self.session().send(f"loop {turns}")).output == f"done {turns}"

    async def against_peer(self, turns: int) -> None:
        script = HERE / "pool" / "pydantic_ai_run.py"
        command = [venv("pydantic_ai+temporal", PEER), script, self.temporal.address, self.url]
        done = subprocess.run(
            [*command, f"loop {turns}"], env=ENV | {"PYTHONPATH": HERE}, capture_output=True
        )
        with self.pool(1):
            await self.loop(5)
            ours = await self.many(1, lambda _: self.loop(turns))
        if done.returncode:
            cause = [line for line in done.stderr.decode().splitlines() if "Error: " in line][:1]
            print(f"{turns} turns: retinue {ours:.2f} s; the peer failed: {cause}")
            return await self.against_peer(turns * 3 // 4)
        answer, _, seconds = done.stdout.decode().splitlines()[-1].rpartition(" ")
        assert answer == f"done {turns}"
        print(
            f"{turns} turns: retinue {ours:.2f} s, pydantic-ai {float(seconds):.1f} s, "
            f"{float(seconds) / ours:.0f}x"
        )

    async def throughput(self, count: int, prompt: str, *flags: object) -> None:
        async def one(_: int) -> None:
            assert (await self.session().send(prompt)).status == "done"

        for size in (1, 2):
            with self.pool(size, *flags) as workers:
                await asyncio.sleep(3)
                await self.many(10, lambda _: self.loop(1))
                parts = {
                    "workers": workers,
                    "PostgreSQL": [self.postgres.process],
                    "Temporal": [self.temporal.process],
                }

                def cpu(parts: dict = parts) -> dict[str, float]:
                    used = {k: sum(stat(p.pid)[0] for p in group) for k, group in parts.items()}
                    return used | {"sender": time.process_time()}

                before = cpu()
                seconds = await self.many(count, one)
                each = {k: round((used - before[k]) / count * 1e3, 1) for k, used in cpu().items()}
            with psycopg.connect(self.store) as db:
                ((stored,),) = db.execute("SELECT pg_total_relation_size('retinue.events')")
            print(
                f"`{prompt}` {flags}, {size} workers: {count / seconds:.1f} sessions/s; "
                f"CPU ms a session {each}; {stored / count / 1e3:.0f} KB a session"
            )

    async def takeover(self) -> None:
        for blow in (signal.SIGKILL, signal.SIGSTOP):
            with self.pool(3) as workers:
                await asyncio.sleep(4)
                sessions = [self.session() for _ in range(30)]
                running = asyncio.gather(*(s.send("loop 3 latency=1000") for s in sessions))
                await asyncio.sleep(2)
                workers[0].send_signal(blow)
                struck = time.time()
                assert {result.output for result in await running} == {"done 3"}
                events = [event for session in sessions for event in await session.events()]
                waits = [e.time - struck for e in events if isinstance(e, TurnReopened)]
            print(f"{blow.name}: {len(waits)} taken over in {min(waits):.1f}-{max(waits):.1f} s")

    async def paused(self, count: int) -> None:
        async def pause(number: int) -> None:
            assert (await self.session("buyer", f"s{number}").send("buy")).status == "paused"

        with self.pool(1, "--concurrency", 20) as (worker,):
            await self.many(count // 10, pause)
            before = stat(worker.pid)[1]
            await self.many(count - count // 10, lambda number: pause(number + count // 10))
            after, times = stat(worker.pid)[1], []
            waiting = len(await Store(self.store).sessions(status="paused", limit=2 * count))
            for number in range(0, count, count // 50):
                start = time.monotonic()
                assert (await self.session("buyer", f"s{number}").approve()).output == "bought"
                times.append(time.monotonic() - start)
        print(
            f"{waiting} paused on 20 slots: the worker has {before:.0f} MB after a tenth and "
            f"{after:.0f} MB after all; approval to done takes {median(times):.2f} s, "
            f"{max(times):.2f} s at most"
        )


async def main(parts: list[str]) -> None:
    with services.Postgres() as postgres, services.Temporal() as temporal, model_server() as url:
        bench = Bench(postgres, temporal, f"{url}/v1")
        if "peer" in parts:
            await bench.against_peer(200)
        if "throughput" in parts:
            await bench.throughput(300, "loop 10")
            await bench.throughput(60, "loop 10 latency=200", "--concurrency", 10)
        if "takeover" in parts:
            await bench.takeover()
        if "paused" in parts:
            await bench.paused(10_000)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["peer", "throughput", "takeover", "paused"])
    asyncio.run(main(parser.parse_args().parts))
