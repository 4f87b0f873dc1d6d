"""Typed results. The schema is asked for in words, which every model can follow."""

import re
from typing import TYPE_CHECKING, Any

from msgspec import DecodeError
from msgspec.json import decode, encode

from retinue.errors import ToolError
from retinue.messages import as_text

if TYPE_CHECKING:
    from retinue.runtime.shapes.schema import Shape

RETRIES = 2
_FENCED = re.compile(r"```(?:json)?\s*\n(.*?)```", re.DOTALL | re.IGNORECASE)
_KEY = re.compile(r"""["'{] *([\w-]+)["']?\s*:""")
_KINDS: dict[type, str] = {dict: "object", list: "array"}


def instructions(shape: Shape) -> str:
    return (
        "When you have finished, reply with only a JSON value that fits this schema, and no "
        f"other text:\n{as_text(shape.schema)}"
    )


def correction(error: ToolError) -> str:
    return f"That answer does not fit the schema: {error}. Reply again with only the JSON value."


def read(shape: Shape, text: str) -> Any:
    """Parse a model's answer as JSON data.

    Models wrap it in a fence or a sentence, or drop a word's quotes.
    """
    text = text.strip()
    readings: list[str | bytes] = [*_FENCED.findall(text)[-1:], text]
    if shape.outline.fields.isdisjoint(_KEY.findall(text)):  # Or it is a try at an object.
        readings.append(encode(text))
    inner = [text[text.find(a) : text.rfind(b) + 1] for a, b in ("{}", "[]") if a in text]
    readings += sorted(inner, key=len, reverse=True)
    errors = []
    for reading in readings:
        try:
            written = decode(reading)
            return shape.canonical(shape.parse(reading), written)
        except ToolError as error:
            if type(written) in _KINDS and shape.outline.allows(_KINDS[type(written)]):
                raise  # This is its answer. Neither its text nor a part of it may stand in.
            if not isinstance(reading, bytes):
                errors.append(error)
        except DecodeError, RecursionError:
            continue
    raise errors[0] if errors else ToolError("it is not JSON")
