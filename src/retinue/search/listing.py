"""Names and descriptions within a budget, however many there are."""

from collections.abc import Mapping
from dataclasses import dataclass
from html import escape

from msgspec.json import encode

BUDGET = 5500
"""The most characters in a listing.

With the wording and the tools, a request grows by under 8,000.
"""
LONGEST, SHORT = 1536, 160
_MARKUP = 30


@dataclass(frozen=True)
class Listing:
    """Names with their descriptions, fitted to the budget."""

    entries: dict[str, str]
    partial: bool
    """Whether entries were left out or shortened to fit."""

    def as_xml(self, outer: str, inner: str) -> str:
        lines = [
            f'<{inner} name="{escape(name)}">{escape(text, quote=False)}</{inner}>'
            for name, text in self.entries.items()
        ]
        return "\n".join([f"<{outer}>", *lines, f"</{outer}>"])


def listing_of(descriptions: Mapping[str, str]) -> Listing:
    for longest in (LONGEST, 400, SHORT):
        entries = {}
        left = BUDGET
        for name, description in descriptions.items():
            text = " ".join(description.split())
            text = text if len(text) <= longest else f"{text[: longest - 1]}…"
            left -= len(encode(escape(name) + escape(text, quote=False)).decode()) + _MARKUP
            if left < 0:
                break
            entries[name] = text
        else:
            return Listing(entries, partial=longest != LONGEST)
    return Listing(entries, partial=True)
