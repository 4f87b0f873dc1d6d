"""The handle that tools, flows and hooks are given."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable
from typing import Any, Protocol

from retinue.messages import Json
from retinue.models import Model
from retinue.runtime.limits import Limits


class AgentInfo(Protocol):
    """What a context tells of an agent."""

    name: str
    description: str

    @property
    def kind(self) -> str:
        """`agent`, or `flow` for one that is Python code."""


class Context[Deps = Any](ABC):
    """A running call. Annotate a tool's parameter with this to be given it; hooks always are."""

    __slots__ = ()

    @property
    @abstractmethod
    def agent(self) -> AgentInfo:
        """The agent that makes this call, or whose turn or request this is."""

    @property
    @abstractmethod
    def model(self) -> Model:
        """That agent's model."""

    @property
    @abstractmethod
    def session(self) -> str:
        """The session's id."""

    @property
    @abstractmethod
    def path(self) -> str:
        """The name of this execution, which stays the same across resumes."""

    @property
    @abstractmethod
    def idempotency_key(self) -> str:
        """A key for an outside service that can drop a repeated request."""

    @property
    @abstractmethod
    def deps(self) -> Deps:
        """The application's own objects, as the session was given them."""

    @property
    @abstractmethod
    def limits(self) -> Limits:
        """What one user turn of the session may use."""

    @property
    @abstractmethod
    def state(self) -> Json:
        """The session's state: JSON data, shared by the tree and stored when this call ends."""

    @abstractmethod
    def call(self, tool: Any, prompt: str | None = None, /, **arguments: Any) -> Awaitable[Any]:
        """In a flow: call a tool or an agent, and return its value.

        Raises `CallFailed` if it does not finish.
        """

    @abstractmethod
    async def parallel(self, *branches: Awaitable[Any]) -> list[Any]:
        """In a flow: run these side by side. If one raises, that is raised once all have ended."""

    @abstractmethod
    async def ask(self, question: str) -> str | None:
        """Put a question to the operator, durably. None means that they declined to answer."""
