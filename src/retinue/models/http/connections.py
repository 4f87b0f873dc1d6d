"""One pool of HTTP connections for each event loop, which closes with the loop."""

import asyncio
from collections.abc import AsyncIterator
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

_pools: dict[
    asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncIterator[aiohttp.ClientSession]]
] = {}


async def client() -> aiohttp.ClientSession:
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        owner = _own_pool(loop)
        _pools[loop] = await anext(owner), owner
    return _pools[loop][0]


async def _own_pool(loop: asyncio.AbstractEventLoop) -> AsyncIterator[aiohttp.ClientSession]:
    """Yield a loop's pool of connections, and close it with the loop.

    It is a generator because a loop closes those as it shuts down, so users have nothing to close.
    """
    try:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
        ) as session:
            yield session
    finally:
        _pools.pop(loop, None)


def proxy_for(url: URL) -> URL | None:
    """The environment's proxy. aiohttp's own look-up takes a thread for every request."""
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(f"{url.host}:{url.port}"):
        return None
    return URL(proxy if "://" in proxy else f"http://{proxy}")
