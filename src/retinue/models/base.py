"""The one method that a model has."""

import os
from abc import ABC, abstractmethod
from typing import Protocol

from msgspec import Struct
from msgspec.json import encode

from retinue.messages import Json, Message, Reply
from retinue.models.attachments import is_text
from retinue.models.prices import window_of


class ToolSpec(Struct, frozen=True, dict=True):
    """A tool as a model is offered it. The name is legal at every provider."""

    name: str
    description: str
    parameters: Json


class ModelRequest(Struct, frozen=True):
    """All that a model is given for one reply: the system prompt, messages, tools and options."""

    system: str
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...] = ()
    output: Json | None = None
    """The schema that a final answer must fit. The system prompt states it too."""
    answer_only: bool = False
    """Whether no tool should be called.

    The tools stay declared, so that the prefix is unchanged.
    """
    effort: str | None = None
    web_search: bool = False
    """Whether the provider may search the web itself. See `Model.searches`."""
    aside: bool = False
    """Whether it is outside the conversation, as a request for a summary is."""

    def size(self, start: int = 0) -> int:
        """Estimate the tokens of the messages from `start`.

        From 0, the system prompt and the tools count too.
        """
        fixed = 0 if start else len(self.system) + len(encode(self.tools))
        return fixed // 3 + sum(map(tokens_in, self.messages[start:]))


def tokens_in(message: Message) -> int:
    """Estimate a message's tokens, erring on the high side."""
    size = len(message.text.encode()) + 30
    if isinstance(message, Reply):
        return (size + sum(len(call.arguments) + 60 for call in message.calls)) // 3
    for media in message.media:
        size += len(media.data) + 60 if is_text(media) else 3 * 1600
    return size // 3


class Sink(Protocol):
    """Takes a reply while it is being written."""

    def text(self, text: str) -> None: ...

    def reasoning(self, text: str) -> None: ...

    def retrying(self, reason: str, delay: float) -> None:
        """Take note that the request will be made again, so what was sent so far is void."""


class Model(ABC):
    """The base of all models. A subclass need only implement `reply`."""

    name: str = "custom:model"
    """Its name, as `provider:name`."""
    at_vendor: bool = False
    """Whether its server is the provider's own, and so has that provider's other models too."""
    searches: bool = False
    """Whether it can search the web itself."""
    is_steered: bool = False
    """Whether it has aids, which want a `SteeredRequest`."""
    window: int | None = None
    """Its context window in tokens, if that is known."""

    @abstractmethod
    async def reply(self, request: ModelRequest, sink: Sink) -> Reply:
        """Stream a reply to `sink` and return it whole, or raise `ModelError`."""

    async def find_window(self) -> int | None:
        """Look the window up. That may be slow, so it is asked only of a long conversation."""
        return window_of(self.name) if self.at_vendor else None

    @property
    def provider(self) -> str:
        return self.name.partition(":")[0]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


def new_call_id() -> str:
    """Make a random id for a call.

    It has nine letters and digits, which is what the strictest server (Mistral's) accepts.
    """
    return os.urandom(5).hex()[:9]
