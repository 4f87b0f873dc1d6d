"""What a provider's error means: its message, and whether and when to try again."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import msgspec

from retinue.errors import ContextOverflow, ModelError

_OUT_OF_CREDIT = re.compile(
    rb"insufficient_quota|credit_balance_exhausted|billing_not_active"
    rb"|(spend|usage|billing_hard)_limit_(reached|exceeded)"
)
_OVERFLOW = re.compile(
    r"(?i)context[ _](length|window|size)|prompt is too long|too many (input )?tokens"
    r"|exceeds the maximum number of tokens|reduce the length of the messages|HTTP 413"
)


def http_failure(
    status: int, headers: Mapping[str, str], body: bytes, key_variable: str
) -> ModelError:
    text = body.decode(errors="replace")
    with suppress(msgspec.DecodeError):
        text = error_text(msgspec.json.decode(body))
    mend = {
        401: f" Check {key_variable}.",
        403: f" Check that {key_variable} may use this model.",
        404: " Check the model's name and the base URL.",
    }.get(status, "")
    retryable = {"true": True, "false": False}.get(
        headers.get("x-should-retry", ""),
        is_transient(status) and not _OUT_OF_CREDIT.search(body),
    )
    message = f"HTTP {status}: {text[:1000].strip().rstrip('.')}.{mend}"
    error = failure_of(message, retryable, status)
    error.retry_after = _retry_after(headers, body)
    return error


def failure_of(message: str, retryable: bool, status: int = 0) -> ModelError:
    """Build the error for a provider's message, which may be a `ContextOverflow`.

    Providers tell a full context window from other bad requests only in words.
    """
    if _OVERFLOW.search(message) and not re.search("(?i)HTTP 429|rate.?limit|per min", message):
        return with_status(ContextOverflow(message), status)
    return with_status(ModelError(message, retryable=retryable), status)


def with_status(error: ModelError, status: int) -> ModelError:
    error.status = status
    return error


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


def _retry_after(headers: Mapping[str, str], body: bytes) -> float:
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    in_body = re.search(rb'"retryDelay":\s*"(\d+)', body)  # Gemini's way.
    return float(in_body[1]) if in_body else 0
