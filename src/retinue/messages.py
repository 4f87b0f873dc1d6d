"""What a model reads and writes: frozen data that belongs to no provider."""

import re
from base64 import b64encode
from collections.abc import Iterable
from hashlib import sha256
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct

from retinue.errors import ConfigError

Json = dict[str, Any]
MAX_DEPTH = 200
"""The deepest that a JSON value may nest."""


def well_formed(text: str) -> str:
    """Replace lone surrogates, which file names and arguments can hold and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def as_text(value: Any) -> str:
    """A JSON value as a model reads it: a string as it is, anything else as JSON."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


class Usage(Struct, frozen=True, omit_defaults=True, gc=False):
    """Model use. Cached tokens are among the input tokens, and reasoning among the output."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
        )


class ToolCall(Struct, frozen=True, omit_defaults=True, gc=False):
    """A call as the model wrote it. `arguments` is its own text, which may not be JSON."""

    id: str
    name: str
    arguments: str


class _Message(Struct, frozen=True, omit_defaults=True, dict=True):
    """The base of messages.

    A wire format keeps its encoding of a message in `__dict__`, so it encodes each once.
    """


class Media(Struct, frozen=True, gc=False, eq=False, omit_defaults=True):
    """An image, a PDF or another file. A tool may return one, alone or in a list with text."""

    mime: str
    data: bytes
    blob: str = ""
    """Inside the journal, the digest under which a large one's data is stored."""

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, Media) and self.mime == other.mime):
            return False
        if self.data and other.data:
            return self.data == other.data
        return self._digest() == other._digest()

    def __hash__(self) -> int:
        return hash((self.mime, self._digest()))

    def _digest(self) -> str:
        return sha256(self.data).hexdigest() if self.data else self.blob

    @property
    def base64(self) -> str:
        return b64encode(self.data).decode()

    @property
    def url(self) -> str:
        return f"data:{self.mime};base64,{self.base64}"

    def __repr__(self) -> str:
        return f"<Media {self.mime}, {len(self.data)} bytes>"


class UserMessage(_Message, frozen=True):
    """A message to the model in the user's role, with any attachments."""

    text: str
    media: tuple[Media, ...] = ()


class Reply(_Message, frozen=True):
    """A model's whole answer to one request."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    stop: Literal["end", "length", "refusal"] = "end"
    usage: Usage = Usage(requests=1)
    model: str = ""
    """The `provider:name` that wrote it."""
    reasoning: str = ""
    reasoning_field: str = ""
    """Where the server put the reasoning, and so where it wants it back."""
    opaque: Any = None
    """Signed or encrypted blocks, for the provider that made them and nobody else."""
    sources: tuple[str, ...] = ()
    """The pages that a provider's own web search drew on."""
    agent: str = ""
    """Who spoke. The runtime fills it in."""
    context: int = 0
    """The tokens that the conversation now fills, where `usage` sums several passes over it."""
    media: ClassVar[tuple[Media, ...]] = ()


class ToolMessage(_Message, frozen=True):
    """The result of one call."""

    call: ToolCall
    text: str
    failed: bool = False
    media: tuple[Media, ...] = ()


Message = UserMessage | Reply | ToolMessage


def json_object(text: str) -> Json | None:
    """The object that a model wrote, or None if it is not one. Writing nothing means `{}`."""
    try:
        value = msgspec.json.decode(text) if text.strip() else {}
    except msgspec.DecodeError, RecursionError:
        return None
    if not isinstance(value, dict) or (len(text) > 2 * MAX_DEPTH and is_too_deep(value)):
        return None
    return value


def is_too_deep(value: Any, most: int = MAX_DEPTH) -> bool:
    level = [value]
    for _ in range(most):
        rows = (one.values() if isinstance(one, dict) else one for one in level)
        level = [one for row in rows for one in row if isinstance(one, dict | list | tuple)]
        if not level:
            return False
    return True


def json_copy(value: Any) -> Any:
    """A copy of JSON data, which its taker may change."""
    return value if isinstance(value, str) else msgspec.json.decode(msgspec.json.encode(value))


def checked_media(media: Iterable[object]) -> tuple[Media, ...]:
    """Return attachments in a form that can be stored.

    Raises `ConfigError`, most often for a path as the data.
    """
    checked = []
    for one in media:
        if not (isinstance(one, Media) and isinstance(one.mime, str)):
            raise ConfigError(f"An attachment is a Media(mime, data), not {one!r:.100}.")
        if not isinstance(one.data, bytes | bytearray | memoryview):
            raise ConfigError(
                f"A Media's data is bytes, not {one.data!r:.100}. Use Path(...).read_bytes()."
            )
        checked.append(Media(well_formed(one.mime), bytes(one.data)))
    return tuple(checked)


def wrapped(tag: str, attributes: str, text: str) -> str:
    """Text between tags that nothing inside it can close or imitate."""
    inner = re.sub(rf"(?i)<(?=\s*/?\s*{tag}\b)", "&lt;", text)
    return f"<{tag} {attributes}".rstrip() + f">\n{inner}\n</{tag}>"
