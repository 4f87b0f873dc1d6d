"""WebFetch and WebSearch."""

import ipaddress
import os
import re
import socket
from collections.abc import Sequence
from typing import Any
from urllib.parse import urljoin, urlsplit

from retinue.errors import ToolError
from retinue.events import Outcome
from retinue.messages import Json, UserMessage, well_formed
from retinue.models import ModelRequest
from retinue.permissions.policy import Policy
from retinue.permissions.rules import Access
from retinue.runtime.context import Context
from retinue.runtime.conversation import Conversation
from retinue.runtime.functions import in_thread
from retinue.workspace.tools.base import WorkspaceTool, optional

MAX_PAGE, SECONDS, REDIRECTS = 5 * 2**20, 30, 5
BRAVE = "https://api.search.brave.com/res/v1/web/search"
_REDIRECTORS = ("vertexaisearch.cloud.google.com",)
"""Hosts that hide whose page a link leads to. Gemini cites through this one."""
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address.partition("%")[0])
    if isinstance(ip, ipaddress.IPv6Address):  # These forms carry an IPv4 address.
        translated = ip in _NAT64 or int(ip) < 2**32
        inner = ipaddress.IPv4Address(int(ip) % 2**32) if translated else ip.ipv4_mapped
        if ip.is_site_local:
            return False
        ip = inner or ip.sixtofour or ip
    return ip.is_global and not ip.is_multicast


def _url(text: str) -> Any:
    """Parse an http or https URL with the client's own parser, so that both see the same host."""
    from yarl import URL

    try:
        url = URL(text.strip())
        if url.scheme in ("http", "https") and url.raw_host and not url.raw_user:
            return url
    except ValueError:
        pass
    raise ToolError(f"{text[:200]} is not an http or https URL without a user name.")


def _access(url: Any) -> Access:
    return Access("fetch", url.raw_host.rstrip("."))


class WebFetch(WorkspaceTool):
    """The tool that fetches a web page as Markdown."""

    description = "Get a web page as Markdown."
    kind = "read"
    read_only = True
    timeout = SECONDS
    fields = {"url": str, "prompt": optional(str, "What you are looking for.")}

    def accesses(self, ctx: Context, values: Any) -> Sequence[Access]:
        return [_access(_url(values["url"]))]

    async def run(self, ctx: Context, values: Any) -> Outcome:
        url = first = _url(values["url"])
        for _ in range(REDIRECTS + 1):
            page = await self._get(ctx, url)
            if isinstance(page, Outcome):
                return page
            url = _url(page)
            if url.raw_host != first.raw_host and not self._may_follow(ctx, _access(url)):
                return Outcome(f"It redirects to another host. To go on, fetch {url}")
        raise ToolError(f"It redirects more than {REDIRECTS} times.")

    def _may_follow(self, ctx: Context, access: Access) -> bool:
        confined = self.confined_to
        within = not confined or any(rule.matches(None, self.name, access) for rule in confined)
        return within and Policy.at(ctx).judge(ctx, None, self.name, access).action == "allow"

    async def _get(self, ctx: Context, url: Any) -> Outcome | str:
        """The page, or where it redirects to. No proxy is used, since it would hide the address."""
        import aiohttp

        access = _access(url)
        named = any(
            rule.specifier and "*" not in rule.specifier and rule.matches(None, self.name, access)
            for rule in Policy.at(ctx).allow
        )

        def connect(info: Any) -> socket.socket:
            family, kind, protocol, _, (address, *_) = info
            if not named and not is_public(address):
                raise ToolError(
                    f"{access.target} is at the private address {address}. Only the allow rule "
                    f"WebFetch(domain:{access.target}) opens it."
                )
            return socket.socket(family, kind, protocol)

        connector = aiohttp.TCPConnector(socket_factory=connect, happy_eyeballs_delay=None)
        headers = {"User-Agent": "retinue", "Accept": "text/markdown, text/html, */*;q=0.5"}
        try:
            async with (
                aiohttp.ClientSession(connector=connector, headers=headers) as client,
                client.get(url, allow_redirects=False) as response,
            ):
                if 300 <= response.status < 400 and "Location" in response.headers:
                    return urljoin(str(url), response.headers["Location"])
                body = bytearray()
                while len(body) <= MAX_PAGE and (block := await response.content.read(2**16)):
                    body += block
        except aiohttp.ClientError as error:
            raise ToolError(f"{url} cannot be fetched: {error}") from None
        if response.status >= 400:
            raise ToolError(f"{url} answered with HTTP {response.status}.")
        page = bytes(body[:MAX_PAGE])
        text = await in_thread(lambda: _as_text(page, response.content_type, response.charset))
        note = "Only its first 5 MB were fetched." if len(body) > MAX_PAGE else ""
        return Outcome(text, note=note)


def _as_text(body: bytes, kind: str, charset: str | None) -> str:
    if "html" in kind:
        from bs4 import BeautifulSoup
        from markdownify import MarkdownConverter

        page = BeautifulSoup(body, "html.parser", from_encoding=charset)
        for element in page(["script", "style", "noscript", "svg", "template", "iframe"]):
            element.decompose()
        text = MarkdownConverter(heading_style="ATX").convert_soup(page)
        return well_formed(re.sub(r"\n{3,}", "\n\n", text).strip())
    if b"\0" in body[:8192]:
        raise ToolError(f"It is {kind}, not text.")
    try:
        return well_formed(body.decode(charset or "utf-8", "replace"))
    except LookupError:
        raise ToolError(f"It is in an unknown encoding, {charset}.") from None


def has_search_service() -> bool:
    return bool(os.environ.get("BRAVE_API_KEY") or os.environ.get("SEARXNG_URL"))


class WebSearch(WorkspaceTool):
    """The tool that searches the web, through a search service or else the model's provider."""

    description = "Search the web."
    kind = "read"
    read_only = True
    timeout = 180
    fields = {
        "query": str,
        "allowed_domains": optional(list[str]),
        "blocked_domains": optional(list[str]),
    }

    def accesses(self, ctx: Context, values: Any) -> Sequence[Access]:
        return [Access("tool")]

    async def run(self, ctx: Context, values: Any) -> Outcome:
        allowed = values["allowed_domains"] or []
        blocked = values["blocked_domains"] or []
        if not has_search_service():
            return await _by_provider(ctx, values["query"], allowed, blocked)
        hits = [
            "\n".join(
                str(hit[key]) for key in ("title", "url", "description", "content") if key in hit
            )
            for hit in await _by_service(values["query"])
            if _is_wanted(hit["url"], allowed, blocked)
        ]
        return Outcome(re.sub("</?strong>", "", "\n\n".join(hits[:10])) or "Nothing was found.")


def _is_wanted(url: str, allowed: Sequence[str], blocked: Sequence[str]) -> bool:
    return (not allowed or _is_under(url, allowed)) and not _is_under(url, blocked)


def _is_under(url: str, domains: Sequence[str]) -> bool:
    return any(f".{urlsplit(url).hostname}".endswith(f".{domain.lower()}") for domain in domains)


async def _by_service(query: str) -> list[Json]:
    import aiohttp

    if searxng := os.environ.get("SEARXNG_URL"):
        url = f"{searxng.rstrip('/')}/search"
        extra = {"format": "json"}
        headers = {}
    else:
        url = BRAVE
        extra = {"count": "20"}
        headers = {"X-Subscription-Token": os.environ["BRAVE_API_KEY"].strip()}
    try:
        async with (
            aiohttp.ClientSession(headers=headers, trust_env=True) as client,
            client.get(url, params={"q": query} | extra, allow_redirects=False) as response,
        ):
            if response.status != 200:
                mend = "that SearXNG has the json format on" if searxng else "BRAVE_API_KEY"
                raise ToolError(
                    f"The search service answered HTTP {response.status}. Check {mend}."
                )
            found = await response.json(content_type=None)
    except aiohttp.ClientError as error:
        raise ToolError(f"The search service cannot be reached ({type(error).__name__}).") from None
    return list(found.get("web", found).get("results", ()))


async def _by_provider(ctx: Context, query: str, allowed: list[str], blocked: list[str]) -> Outcome:
    """Search the web through the model's provider.

    It is a request of its own, since some models cannot mix their search with function tools.
    """
    if not ctx.model.searches:
        raise ToolError("No search service is set. Set BRAVE_API_KEY or SEARXNG_URL.")
    limits = [f"Use only {', '.join(allowed)}."] if allowed else []
    if blocked:
        limits.append(f"Do not use {', '.join(blocked)}.")
    system = " ".join(["Search the web for this, and report what the sources say.", *limits])
    reply = await Conversation(ctx).ask_aside(
        ModelRequest(system, (UserMessage(query),), web_search=True)
    )
    text = reply.text
    sources = list(reply.sources)
    if limits:  # The model may not have kept to them, and its report cannot be taken apart.
        sources = [url for url in sources if _is_wanted(url, allowed, [*blocked, *_REDIRECTORS])]
        if not sources or len(sources) < len(reply.sources):
            text = "The report is left out: its sources are not all known to fit those domains."
    return Outcome("\n".join([text, "\nSources:", *sources]) if sources else text)
