"""`retinue mcp` and `retinue serve`."""

import asyncio
import os
from argparse import Namespace

from retinue.cli.listener import bind
from retinue.cli.opening import launch_from_flags
from retinue.cli.terminal import output_reserved
from retinue.project import LaunchOptions, Project
from retinue.session.store import Store


def mcp(options: Namespace) -> int:
    from retinue.server.mcp import McpService

    with output_reserved():
        project, launch, store = _open(options)
        service = McpService(project, store, launch.model)
    if options.port is None and not options.http:
        asyncio.run(service.over_stdio())
        return 0
    from retinue.server.listening import guarded, listen, token_from

    listener, url = bind(options.host, 8000 if options.port is None else options.port)
    app = service.server.streamable_http_app(host=options.host)
    listen(guarded(app, url, token_from("RETINUE_TOKEN", "Token")), listener, f"{url}/mcp")
    return 0


def serve(options: Namespace) -> int:
    from retinue.server.listening import listen
    from retinue.server.serving import whole_app
    from retinue.server.site import Site

    project, launch, store = _open(options)
    site = Site(project, store, agent=launch.agent, model=launch.model)
    listener, url = bind(options.host, 8000 if options.port is None else options.port)
    listen(whole_app(site, (options.url or url).rstrip("/")), listener, url)
    return 0


def _open(options: Namespace) -> tuple[Project, LaunchOptions, Store]:
    store = Store(options.store)
    options.session = None
    launch = launch_from_flags(options, store)
    project = Project.reopen(launch)
    os.chdir(project.folder)
    return project, launch, store
