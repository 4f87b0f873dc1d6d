"""What the wire formats share: the streamed request and its retries."""

import asyncio
import io
import os
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple

import aiohttp
import msgspec
from yarl import URL

from retinue.errors import ConfigError, ModelError
from retinue.messages import Json, Message, Reply
from retinue.models.base import Model, ModelRequest, Sink
from retinue.models.failures import http_failure, with_status
from retinue.models.http.connections import client, proxy_for
from retinue.models.http.sse import EventSplitter, WholeBody
from retinue.timeouts import Timeout

FIRST_DELAY, LONGEST_DELAY, LONGEST_RETRY_AFTER = 0.5, 8.0, 120.0
RETRIES_UNREACHABLE = 2
"""Retries for a server that cannot be reached at all, which is more often off than busy."""
SEQUELS = 10

_held_until: dict[bytes, float] = {}
"""For each account that was answered 429: the time before which it sends no request."""

encode = msgspec.json.Encoder().encode


class Reader(ABC):
    """Builds one reply from a response."""

    def __init__(self, model: str, sink: Sink) -> None:
        self._model = model
        self._sink = sink

    @abstractmethod
    def event(self, data: bytes) -> None:
        """Take one event of a stream, or the whole body of a server that did not stream."""

    @abstractmethod
    def reply(self) -> Reply: ...

    def sequel(self, body: bytes) -> bytes | None:
        """The request that goes on with a reply which the provider has paused."""
        return None


class Vendor(NamedTuple):
    """A provider's name and URL, and the variables that give another URL and the key."""

    provider: str
    url: str
    url_variable: str
    key_variables: tuple[str, ...]


class HttpModel(Model):
    """A model behind a streaming HTTP API.

    Args:
        model: Its name at the server.
        base_url: The default is the provider's variable, else its own server. The provider's key
            variable is not read for a URL given here.
        timeout: The longest silence from the server, in seconds.
        window: Its context window, in tokens.
        settings: More fields for every request, as the provider's API spells them.
    """

    vendor: Vendor

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = 300,
        retries: int = 7,
        window: int | None = None,
        settings: Json | None = None,
    ) -> None:
        vendor = self.vendor
        self.name = f"{vendor.provider}:{model}"
        self.model = model
        self.window = window
        self.settings = settings or {}
        self._retries = retries
        found = [name for name in vendor.key_variables if os.environ.get(name)]
        self._key_variable = (found or vendor.key_variables)[0]
        if api_key is None and base_url in (None, vendor.url):
            api_key = os.environ.get(self._key_variable)
        self._key = (api_key or "").strip()
        self.base_url = (base_url or self.default_url()).strip().rstrip("/")
        if self.base_url == vendor.url and not self._key:
            raise ConfigError(f"{self.name} needs a key. Set {self._key_variable}.")
        try:
            self._url = URL(self.base_url + self.path())
        except ValueError:
            self._url = URL()
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise ConfigError(f"The base URL for {self.name} must start with http:// or https://.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError(f"{self._key_variable} holds a character that no key has.")
        self._headers = {"Content-Type": "application/json", **self.headers(), **(headers or {})}
        self._proxy = proxy_for(self._url)
        self._account = _account(self._url, self._key, headers or {})
        self._silence = timeout
        self._timeout = aiohttp.ClientTimeout(sock_connect=min(timeout, 15))

    def default_url(self) -> str:
        return os.environ.get(self.vendor.url_variable) or self.vendor.url

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._key}"} if self._key else {}

    @abstractmethod
    def path(self) -> str: ...

    @abstractmethod
    def body(self, request: ModelRequest) -> bytes: ...

    @abstractmethod
    def reader(self, sink: Sink) -> Reader: ...

    def head(self, fields: Json) -> bytes:
        """The start of a body: these fields under the user's settings, with no closing brace."""
        return encode(_merged(fields, self.settings) if self.settings else fields)[:-1]

    async def look_up(self, url: str, body: Json | None = None) -> Any:
        """What the server says of itself; None if it does not say."""
        with suppress(aiohttp.ClientError, TimeoutError, ValueError):
            async with (await client()).request(
                "POST" if body else "GET",
                url,
                json=body,
                headers=self._headers,
                proxy=self._proxy,
                timeout=aiohttp.ClientTimeout(self._silence if body else 5, sock_connect=15),
                allow_redirects=False,
                raise_for_status=True,
            ) as response:
                return await response.json(content_type=None)
        return None

    def grouped(
        self,
        messages: Sequence[Message],
        to_parts: Callable[[Message], list[Json]],
        *openings: bytes,
    ) -> bytes:
        """Encode messages as entries whose roles alternate, for the APIs that need that.

        The openings start a user's and a model's entry.
        """
        pieces = []
        role = None
        for message, parts in zip(messages, self.encoded(messages, to_parts), strict=True):
            own = type(message) is Reply
            if own is role:
                pieces.append(b",")
            elif role is None:
                pieces.append(openings[own])
            else:
                pieces.append(b"]}," + openings[own])
            pieces.append(parts)
            role = own
        pieces.append(b"]}")
        return b"".join(pieces)

    def encoded[T](self, items: Iterable[T], to_wire: Callable[[T], list[Json]]) -> list[bytes]:
        """Messages or tools as runs of JSON values. Each is encoded once, so it never changes."""
        name = self.name
        return [
            item.__dict__.get(name) or item.__dict__.setdefault(name, encode(to_wire(item))[1:-1])
            for item in items
        ]

    async def reply(self, request: ModelRequest, sink: Sink) -> Reply:
        body = self.body(request)
        attempt = 0
        while True:
            retries = self._retries
            try:
                while (wait := _held_until.get(self._account, 0) - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                reader = self.reader(sink)
                await self._attempt(body, reader)
                for _ in range(SEQUELS):
                    if (sequel := reader.sequel(body)) is None:
                        break
                    await self._attempt(sequel, reader)
                return reader.reply()
            except ModelError as error:
                failure = error
            except aiohttp.ClientConnectorError as error:
                retries = min(retries, RETRIES_UNREACHABLE)
                failure = ModelError(
                    f"{error}. Check the base URL and that the server is up", retryable=True
                )
            except TimeoutError:
                failure = ModelError(f"it was silent for {self._silence:g} s", retryable=True)
            except aiohttp.ClientResponseError as error:  # Its own text holds the proxy's URL.
                failure = ModelError(f"{error.status} {error.message}", retryable=True)
                failure.status = error.status
            except aiohttp.ClientError as error:
                failure = ModelError(f"the connection broke ({error})", retryable=True)
            except (msgspec.DecodeError, LookupError, TypeError, AttributeError) as error:
                failure = ModelError(f"its response is not in this API's format ({error!r})")
            reason = f"{self.name} at {self._url.host_port_subcomponent} failed: {failure}"
            if len(self._key) > 8:  # Servers quote a key that they refuse.
                reason = reason.replace(self._key, "[key]")
            hopeless = not failure.retryable or failure.retry_after > LONGEST_RETRY_AFTER
            if hopeless or attempt >= retries:
                tries = f" (tried {attempt + 1} times)" if attempt else ""
                final = type(failure)(reason + tries, retryable=failure.retryable)
                final.retry_after = failure.retry_after
                raise with_status(final, failure.status)
            backoff = min(FIRST_DELAY * 2**attempt, LONGEST_DELAY) * random.uniform(0.75, 1)
            delay = failure.retry_after or backoff
            if failure.status == 429:
                _hold(self._account, delay)
            sink.retrying(reason, delay)
            await asyncio.sleep(delay)
            attempt += 1

    async def _attempt(self, body: bytes, reader: Reader) -> None:
        session = await client()
        with Timeout(self._silence) as silence:
            async with session.post(
                self._url,
                data=_payload(body),
                headers=self._headers,
                proxy=self._proxy,
                timeout=self._timeout,
                allow_redirects=False,
            ) as response:
                silence.restart()
                if response.status != 200:
                    said = await _start_of(response)
                    raise http_failure(response.status, response.headers, said, self._key_variable)
                is_whole = "json" in response.headers.get("Content-Type", "")
                splitter = WholeBody() if is_whole else EventSplitter()
                take = reader.event
                while block := await response.content.readany():
                    silence.restart()
                    for data in splitter.feed(block):
                        take(data)
                try:
                    for data in splitter.finish():
                        take(data)
                except msgspec.DecodeError:
                    if is_whole:  # A stream was cut off, and the reader will miss its ending.
                        raise


def _account(url: URL, key: str, headers: Mapping[str, str]) -> bytes:
    """A server and the credentials for it, as a digest so that no key is kept."""
    custom = sorted((name.lower(), value) for name, value in headers.items())
    return sha256(ascii((str(url.origin()), url.user, url.password, key, custom)).encode()).digest()


def _hold(account: bytes, delay: float) -> None:
    now = time.monotonic()
    for other, until in _held_until.copy().items():  # Other threads' loops write to it too.
        if until <= now:
            _held_until.pop(other, None)
    _held_until[account] = max(_held_until.get(account, 0), now + delay)


def _merged(base: Json, over: Json) -> Json:
    return base | {
        key: _merged(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in over.items()
    }


def _payload(body: bytes) -> Any:
    """Wrap a body of over 1 MB in a stream.

    aiohttp warns of such bytes, which it would write in one piece.
    """
    return body if len(body) <= 2**20 else io.BytesIO(body)


async def _start_of(response: aiohttp.ClientResponse) -> bytes:
    body = b""
    while len(body) < 2**16 and (block := await response.content.readany()):
        body += block
    return body
