"""`retinue worker`."""

import asyncio
import os
import signal
import socket
from argparse import Namespace
from contextlib import AsyncExitStack

from aiohttp import web

from retinue.cli.listener import bind
from retinue.cli.opening import cluster_flags
from retinue.cli.terminal import complain
from retinue.cluster.worker import Worker
from retinue.errors import ConfigError
from retinue.project import Project
from retinue.session.store import Store


def worker(options: Namespace) -> int:
    project = Project(options.folder or ".", trust=options.trust, cluster=cluster_flags(options))
    store = Store(options.store)
    os.chdir(project.folder)
    project.agent()  # A broken team stops start-up.
    if (cluster := project.cluster) is None:
        raise ConfigError(
            "A worker needs a queue. Give --queue NAME, or set `queue` under [cluster] in the "
            "retinue.toml of a trusted folder."
        )
    if project.ignored:  # It would run every session with part of the team missing.
        raise ConfigError(f"A worker needs {project.base} to be trusted. Add --trust.")
    serving = Worker(
        lambda info: project.resume(info, store), cluster, store, concurrency=options.concurrency
    )
    listener = None
    if options.port is not None:
        listener, url = bind(options.host, options.port)
        complain(f"Health is at {url}/health")
    complain(f"Serving the queue {cluster.queue!r} from {store.location}")
    asyncio.run(_serve(serving, listener))
    return 0


async def _serve(serving: Worker, listener: socket.socket | None) -> None:
    """Run a worker and its health endpoint. A signal drains it, and a second ends the process."""
    loop = asyncio.get_running_loop()

    def drain(number: int) -> None:
        loop.remove_signal_handler(number)
        signal.signal(number, signal.SIG_DFL)
        serving.drain()

    async def health(_: web.Request) -> web.Response:
        report = serving.health()
        return web.json_response(report, status=200 if report["status"] == "ok" else 503)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, drain, number)
    async with AsyncExitStack() as stack:
        if listener:
            app = web.Application()
            app.router.add_get("/health", health)
            runner = web.AppRunner(app, access_log=None)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.SockSite(runner, listener).start()
        await serving.run()
