"""One named, typed value that a model supplies."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Parameter:
    annotation: Any
    description: str = ""
    default: Any = ...
