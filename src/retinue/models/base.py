"""The one method that a model has."""

import os
from abc import ABC, abstractmethod
from typing import Protocol

from msgspec import Struct

from retinue.messages import Json, Message, Reply


class ToolSpec(Struct, frozen=True, dict=True):
    """A tool as a model is offered it. The name is legal at every provider."""

    name: str
    description: str
    parameters: Json


class ModelRequest(Struct, frozen=True):
    system: str
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...] = ()
    output: Json | None = None
    """The schema that a final answer must fit. The system prompt states it too."""
    answer_only: bool = False
    """The tools stay declared, so that the prefix is unchanged, but none should be called."""
    effort: str | None = None
    web_search: bool = False
    """Let the provider search the web itself. See `Model.searches`."""


class Sink(Protocol):
    """Takes a reply while it is being written."""

    def text(self, text: str) -> None: ...

    def reasoning(self, text: str) -> None: ...

    def retrying(self, reason: str, delay: float) -> None:
        """What was sent so far is void."""


class Model(ABC):
    name: str = "custom:model"
    """`provider:name`."""
    at_vendor: bool = False
    """Its server is the provider's own, and so has that provider's other models too."""
    searches: bool = False
    """It can search the web itself."""

    @abstractmethod
    async def reply(self, request: ModelRequest, sink: Sink) -> Reply:
        """Stream a reply to `sink` and return it whole, or raise `ModelError`."""

    @property
    def provider(self) -> str:
        return self.name.partition(":")[0]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


def new_call_id() -> str:
    """Nine letters and digits, which is what the strictest server (Mistral's) accepts."""
    return os.urandom(5).hex()[:9]
