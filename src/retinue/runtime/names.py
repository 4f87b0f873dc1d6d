"""Tool names that every provider accepts."""

import re
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache
from zlib import crc32

_LEGAL = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_ILLEGAL = re.compile(r"[^A-Za-z0-9_-]+")


@lru_cache(maxsize=4096)
def legal_name(name: str, *, distinct: bool = False) -> str:
    """Return a form of a tool's name that every provider accepts.

    A legal name is kept. Another is simplified, with a digest if that loses too much of it.
    """
    if _LEGAL.fullmatch(name):
        return name
    unaccented = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    plain = _ILLEGAL.sub("_", unaccented).strip("_")
    if plain[:1].isdigit() or plain[:1] == "-":
        plain = f"_{plain}"
    if distinct or not _LEGAL.fullmatch(plain):
        return f"{plain[:55] or 'tool'}_{crc32(name.encode(errors='replace')):08x}"
    return plain


def choices(name: str, known: Iterable[str], most: int = 30) -> str:
    """Suggest the nearest names and list the known ones, for an error about an unknown name."""
    names = sorted(set(known))
    if not names:
        return "There are none."
    near = get_close_matches(name, names, n=3)
    hint = f"Did you mean {' or '.join(near)}? " if near else ""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return f"{hint}Available: {', '.join(names[:most])}{more}."
