"""Everything that `retinue serve` answers: the API, the console and A2A."""

from importlib.util import find_spec
from pathlib import Path

from retinue.errors import needs
from retinue.server.api import api
from retinue.server.listening import guarded, token_from
from retinue.server.site import Site

with needs("server"):
    from starlette.responses import FileResponse
    from starlette.routing import Route
    from starlette.staticfiles import StaticFiles
    from starlette.types import ASGIApp


CONSOLE = Path(__file__).with_name("console")


def whole_app(site: Site, url: str) -> ASGIApp:
    site.new()  # A broken main agent stops start-up.
    app = api(site)
    token = token_from("RETINUE_TOKEN", "Token")
    app.router.routes.append(Route("/", FileResponse(CONSOLE / "index.html")))
    app.mount("/console", StaticFiles(directory=CONSOLE))
    shell = ["/", "/health", *(f"/console/{file.name}" for file in CONSOLE.iterdir())]
    lesser: dict[str, str | None] = dict.fromkeys(shell)
    if find_spec("a2a"):
        from retinue.server.a2a import a2a_routes

        # The operator's token can approve, so other agents get one that cannot.
        agents_token = token_from("RETINUE_A2A_TOKEN", "Token for A2A clients")
        for route in a2a_routes(site, url):
            app.router.routes.append(route)
            lesser[route.path] = agents_token
    return guarded(app, url, token, lesser)
