"""Taking credentials out of an error's text, before a model, the journal or a log gets it."""

import logging
import os
import re
import traceback
from urllib.parse import quote, unquote

log = logging.getLogger("retinue.failures")

MASK = "[hidden]"
SHORTEST = 6
"""The least length of a secret. A shorter value of a variable is more likely a switch."""
_SECRET = r"(?:pass(?:word|wd|phrase)?|pwd|secret|token|key|credential|sig|signature|auth)s?"
# The patterns are compiled when an error first needs them.
_SECRET_VARIABLE = rf"(?i)(?!(?:OLD)?PWD$|.*_(?:FILE|PATH|DIR|SOCK)$).*{_SECRET}(?:_.*)?"
# A password may hold any character, so it reaches to the last @ of the word.
_URL_PASSWORD = r"(://[^\s/:]{0,200}:)(?!\d{1,5}/)([^\s]{1,1000})(?=@)"
_URL_TOKEN = r"(://)[^\s/:@]{16,1000}(?=@)"
_PARAMETER = (
    rf"(?i)([?&;][\w.-]{{0,40}}{_SECRET}=|\bpassword['\"]?(?:=|: (?=['\"]))['\"]?)[^\s&;'\"]+"
)
_BEARER = r"(\b(?:Bearer|Authorization\W{1,4}\w+) )[\w.~+/=-]{12,}"


def masked(text: str) -> str:
    """The text without the credentials in its URLs, or the values of secret variables."""
    for secret in sorted(_secrets(), key=len, reverse=True):
        text = text.replace(secret, MASK)
    for pattern in (_URL_PASSWORD, _URL_TOKEN, _PARAMETER, _BEARER):
        text = re.sub(pattern, rf"\1{MASK}", text)
    return text


def log_failure(message: str, error: BaseException | None = None) -> None:
    """Log a warning, with the error's traceback if one is given. Both are masked."""
    if log.isEnabledFor(logging.WARNING):
        record = log.makeRecord(log.name, logging.WARNING, "", 0, masked(message), (), None)
        if error:
            record.exc_text = masked("".join(traceback.format_exception(error)).rstrip())
        log.handle(record)


def _secrets() -> set[str]:
    found = set()
    for name, value in os.environ.items():
        if re.fullmatch(_SECRET_VARIABLE, name):
            found |= {value.strip(), quote(value.strip(), safe="", errors="replace")}
        elif url := re.search(_URL_PASSWORD, value):
            found |= {url[2], unquote(url[2])}
    return {secret for secret in found if len(secret) >= SHORTEST}
