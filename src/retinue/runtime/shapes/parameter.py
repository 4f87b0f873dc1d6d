"""One named, typed value that a model supplies."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Parameter:
    """A parameter's type, description and default. A default of `...` makes it required."""

    annotation: Any
    description: str = ""
    default: Any = ...
