"""Every error that retinue raises on purpose.

RetinueError
  ConfigError         the set-up is wrong: a file, a name, a setting, a missing extra
    KeyReused
  StoreError          the journal cannot be read or written
    LeaseLost
  UnknownSession
  RequestError        an answer was not taken, and nothing changed
    UnknownRequest, AlreadyAnswered, InvalidAnswer
  ModelError          a provider failed, after any retries
    ContextOverflow
  LimitReached
  ToolError           raised by a tool, to tell the model what went wrong
    CallFailed
"""

from collections.abc import Iterator
from contextlib import contextmanager


class RetinueError(Exception):
    """The base of retinue's errors. The message names the cause and the mend."""


class ConfigError(RetinueError, ValueError):
    """A definition or a setting is wrong."""


class KeyReused(ConfigError):
    """A message has the key of another message, so it was not taken."""


class StoreError(RetinueError):
    """The journal cannot be read or written."""


class LeaseLost(StoreError):
    """Another process took the session over, so this one may store nothing more."""


class UnknownSession(RetinueError, LookupError):
    """The store holds no such session, or it is another owner's."""


class RequestError(RetinueError):
    """An answer was not taken."""


class UnknownRequest(RequestError, LookupError):
    """The session has no such request."""


class AlreadyAnswered(RequestError):
    """The request was settled or withdrawn before this answer came."""


class InvalidAnswer(RequestError, ValueError):
    """The answer does not fit the request, which stays open."""


class ModelError(RetinueError):
    """A model request failed."""

    status = 0
    retry_after = 0.0

    def __init__(self, message: str, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.retryable = retryable

    @property
    def will_pass(self) -> bool:
        """Whether the same request can succeed later: after an outage, or with a key or credit."""
        return self.retryable or self.status in (401, 402, 429)


class ContextOverflow(ModelError):
    """The request does not fit the model's context window."""


class LimitReached(RetinueError):
    """The turn has used up one of its limits."""

    def __init__(self, message: str, *, shared: bool = False) -> None:
        super().__init__(message)
        self.shared = shared
        """Whether the whole tree has run out, so that no other agent can work around it."""


class ToolError(RetinueError):
    """Raise this in a tool to give the model exactly this message as an error result."""


class CallFailed(ToolError):
    """A flow's call did not finish. `status` says how it ended, such as `denied`."""

    def __init__(self, message: str, status: str) -> None:
        super().__init__(message)
        self.status = status


class Diverged(BaseException):
    """A flow took another course on resume. It is no `Exception`, so the flow cannot catch it."""


def install_hint(extra: str) -> str:
    return f'run `pip install ".[{extra}]"` in a checkout of retinue'


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Turn a failed import into an error that names the command that mends it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"This needs retinue's `{extra}` extra ({error.name} is missing): "
            f"{install_hint(extra)}."
        ) from error
