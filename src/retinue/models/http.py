"""What the wire formats share: the streamed request, its errors and its retries."""

import asyncio
import io
import random
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, Protocol, TypeVar

import aiohttp
import msgspec
from yarl import URL

from retinue.errors import ConfigError, ModelError
from retinue.messages import Json, Reply
from retinue.models.base import Model, ModelRequest, Sink
from retinue.models.connections import client, proxy_for
from retinue.models.sse import EventSplitter

T = TypeVar("T")

FIRST_DELAY, LONGEST_DELAY, LONGEST_RETRY_AFTER = 0.5, 8.0, 120.0
RETRIES_UNREACHABLE = 2
"""A server that cannot be reached at all is more often off than busy."""
OUT_OF_CREDIT = ("insufficient_quota", "enforced_spend_limit_reached")

encode = msgspec.json.Encoder().encode


class Reader(Protocol):
    """Builds one reply from a response."""

    def event(self, data: bytes) -> None:
        """Take one event of a stream, or the whole body of a server that did not stream."""

    def reply(self) -> Reply: ...


class HttpModel(Model):
    """A model behind a streaming HTTP API."""

    def __init__(
        self,
        name: str,
        url: str,
        headers: Mapping[str, str],
        *,
        key: str,
        key_variable: str,
        timeout: float,
        retries: int,
    ) -> None:
        self.name, self._retries = name, retries
        self._key, self._key_variable = key, key_variable
        try:
            self._url = URL(url)
        except ValueError:
            self._url = URL()
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise ConfigError(f"The base URL for {name} must start with http:// or https://.")
        if not (key.isascii() and key.isprintable()):
            raise ConfigError(f"{key_variable} holds a character that no key has. Paste it again.")
        self._headers = {"Content-Type": "application/json", **headers}
        self._proxy = proxy_for(self._url)
        self._timeout = aiohttp.ClientTimeout(sock_connect=min(timeout, 15), sock_read=timeout)

    @abstractmethod
    def body(self, request: ModelRequest) -> bytes: ...

    @abstractmethod
    def reader(self, sink: Sink) -> Reader: ...

    def encoded(self, items: Iterable[T], to_wire: Callable[[T], Json]) -> list[bytes]:
        """Messages or tools as JSON. Each is encoded once, and so never changes on the wire."""
        name = self.name
        return [
            item.__dict__.get(name) or item.__dict__.setdefault(name, encode(to_wire(item)))
            for item in items
        ]

    async def reply(self, request: ModelRequest, sink: Sink) -> Reply:
        body, attempt = self.body(request), 0
        while True:
            retries = self._retries
            try:
                return await self._attempt(body, self.reader(sink))
            except ModelError as error:
                failure = error
            except aiohttp.ClientConnectorError as error:
                retries = min(retries, RETRIES_UNREACHABLE)
                failure = ModelError(
                    f"{error}. Check the base URL and that the server is up", retryable=True
                )
            except TimeoutError:
                failure = ModelError(
                    f"it was silent for {self._timeout.sock_read:g} s", retryable=True
                )
            except aiohttp.ClientResponseError as error:  # Its own text holds the proxy's URL.
                failure = ModelError(f"{error.status} {error.message}", retryable=True)
            except aiohttp.ClientError as error:
                failure = ModelError(f"the connection broke ({error})", retryable=True)
            except msgspec.DecodeError as error:
                failure = ModelError(f"its response is not in this API's format ({error})")
            reason = f"{self.name} at {self._url.host_port_subcomponent} failed: {failure}"
            if len(self._key) > 8:  # Servers quote a key that they refuse.
                reason = reason.replace(self._key, "[key]")
            hopeless = not failure.retryable or failure.retry_after > LONGEST_RETRY_AFTER
            if hopeless or attempt >= retries:
                tries = f" (tried {attempt + 1} times)" if attempt else ""
                raise ModelError(reason + tries, retryable=failure.retryable)
            backoff = min(FIRST_DELAY * 2**attempt, LONGEST_DELAY) * random.uniform(0.75, 1)
            delay = failure.retry_after or backoff
            sink.retrying(reason, delay)
            await asyncio.sleep(delay)
            attempt += 1

    async def _attempt(self, body: bytes, reader: Reader) -> Reply:
        session = await client()
        async with session.post(
            self._url,
            data=_payload(body),
            headers=self._headers,
            proxy=self._proxy,
            timeout=self._timeout,
            allow_redirects=False,
        ) as response:
            if response.status != 200:
                raise self._refusal(response.status, response.headers, await _start_of(response))
            if "json" in response.headers.get("Content-Type", ""):
                reader.event(await response.read())
                return reader.reply()
            splitter, take = EventSplitter(), reader.event
            while block := await response.content.readany():
                for data in splitter.feed(block):
                    take(data)
            with suppress(msgspec.DecodeError):  # Cut off; the reader will miss its ending.
                for data in splitter.finish():
                    take(data)
            return reader.reply()

    def _refusal(self, status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
        text = body.decode(errors="replace")
        with suppress(msgspec.DecodeError):
            text = error_text(msgspec.json.decode(body))
        mend = {
            401: f" Check {self._key_variable}.",
            403: f" Check that {self._key_variable} may use this model.",
            404: " Check the model's name and the base URL.",
        }.get(status, "")
        retryable = {"true": True, "false": False}.get(
            headers.get("x-should-retry", ""),
            is_transient(status) and not any(code.encode() in body for code in OUT_OF_CREDIT),
        )
        return ModelError(
            f"HTTP {status}: {text[:1000].strip().rstrip('.')}.{mend}",
            retryable=retryable,
            retry_after=_retry_after(headers),
        )


def is_transient(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


def error_text(error: Any) -> str:
    """The message in any of the shapes that servers give their errors."""
    match error:
        case {"error": inner} | [inner]:
            return error_text(inner)
        case {"message": message, "metadata": {"raw": raw}}:
            return f"{message}: {raw}"
        case {"message": message} | {"detail": message}:
            return str(message)
    return str(error)


def _payload(body: bytes) -> Any:
    """aiohttp warns of bytes over 1 MB, which it would write in one piece."""
    return body if len(body) <= 2**20 else io.BytesIO(body)


async def _start_of(response: aiohttp.ClientResponse) -> bytes:
    body = b""
    while len(body) < 2**16 and (block := await response.content.readany()):
        body += block
    return body


def _retry_after(headers: Mapping[str, str]) -> float:
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return 0
