"""Lists of tools and names, in all the ways that people write them."""

import re
from typing import Any

_EDGES = " \t\n\"'“”‘’`"
_NOTHING = ("null", "~", "none")


def split_outside_parentheses(text: str, separators: str) -> list[str]:
    if "(" not in text:
        pieces = re.split(f"[{separators}]", text)
    else:
        pieces = []
        depth = 0
        start = 0
        for place, character in enumerate(text):
            depth = max(0, depth + (character == "(") - (character == ")"))
            if not depth and character in separators:
                pieces.append(text[start:place])
                start = place + 1
        pieces.append(text[start:])
    return [entry for piece in pieces if (entry := piece.strip(_EDGES))]


def as_list(value: Any) -> list[str] | None:
    """The entries of a list, or of a string with commas or spaces. None if it is neither."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        # YAML cuts `[Agent(a, b)]` at the comma, so the items are joined and split again.
        return split_outside_parentheses(", ".join(value), ",")
    if not isinstance(value, str):
        return None
    text = value.strip()
    if text.lower() in _NOTHING:
        return []
    if text.startswith("["):
        text = text[1:].removesuffix("]")
    entries = split_outside_parentheses(re.sub(r"(?<=\w) +\(", "(", text), ",;，、\n")
    return split_outside_parentheses(entries[0], " \t\xa0") if len(entries) == 1 else entries
