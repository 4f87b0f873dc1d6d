"""What a trusted file takes from the environment."""

import logging
import os
import re
from collections.abc import Mapping
from typing import Any

from retinue.errors import ConfigError

log = logging.getLogger("retinue")


def expand(value: Any, also: Mapping[str, str] | None = None) -> Any:
    """Expand environment variables in a JSON value.

    It takes `${VAR}` and `${VAR:-default}` anywhere, and `$VAR` as a whole value. Unset, one stays.
    """
    if isinstance(value, dict):
        return {key: expand(inner, also) for key, inner in value.items()}
    if isinstance(value, list):
        return [expand(inner, also) for inner in value]

    def fill(match: re.Match[str]) -> str:
        name = match[1] or match[3]
        found = (also or {}).get(name) or os.environ.get(name) or match[2]
        if found is None:
            log.warning(f"{name} is not set, so {match[0]} stays as it is.")
        return match[0] if found is None else found

    return (
        re.sub(r"\$\{(\w+)(?::-([^}]*))?\}|^\$(\w+)$", fill, value)
        if isinstance(value, str)
        else value
    )


def checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return headers with their values stripped, or raise `ConfigError` for a bad one.

    An HTTP client would quote a bad value, which is often a key, in its error.
    """
    for name, value in headers.items():
        if not (value.isascii() and value.strip().isprintable()):
            raise ConfigError(f"The header {name} has a line break or a character beyond ASCII.")
    return {name: value.strip() for name, value in headers.items()}
