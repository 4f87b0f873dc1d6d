"""Typed results. The schema is asked for in words, which every model can follow."""

import re
from typing import TYPE_CHECKING, Any

from msgspec.json import encode

from retinue.errors import ToolError
from retinue.messages import as_text

if TYPE_CHECKING:
    from retinue.runtime.schema import Shape

RETRIES = 2
_FENCED = re.compile(r"```(?:json)?\s*\n(.*?)```", re.DOTALL | re.IGNORECASE)


def instructions(shape: "Shape") -> str:
    return (
        "When you have finished, reply with only a JSON value that fits this schema, and no "
        f"other text:\n{as_text(shape.schema)}"
    )


def correction(error: ToolError) -> str:
    return f"That answer does not fit the schema: {error}. Reply again with only the JSON value."


def read(shape: "Shape", text: str) -> Any:
    """The answer as JSON data. Models wrap it in a fence or a sentence, or drop a word's quotes."""
    text = text.strip()
    start, end = text.find("{"), text.rfind("}")
    readings = [*_FENCED.findall(text)[-1:], text, encode(text)]
    if 0 <= start < end:
        readings.append(text[start : end + 1])
    errors = []
    for reading in readings:
        try:
            return shape.dump(shape.parse(reading))
        except ToolError as error:
            if not isinstance(reading, bytes):
                errors.append(error)
    raise next((error for error in errors if "Invalid JSON" not in str(error)), errors[0])
