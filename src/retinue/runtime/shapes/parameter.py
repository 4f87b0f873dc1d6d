"""One named, typed value that a model supplies."""

from typing import Any

from msgspec import Struct


class Parameter(Struct, frozen=True):
    """A parameter's type, description and default. A default of `...` makes it required."""

    annotation: Any
    description: str = ""
    default: Any = ...
