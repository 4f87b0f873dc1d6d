"""The short notation for named, typed values: `price: number`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from retinue.errors import ConfigError
from retinue.runtime.shapes.parameter import Parameter

if TYPE_CHECKING:
    from retinue.runtime.shapes.schema import Shape

Fields = Mapping[str, Any] | type
"""Names mapped to types, to type names, or to maps with `type`, `description`, `optional` and
`enum`; or a pydantic model or dataclass."""

TYPES: dict[str, Any] = {
    "string": str, "str": str, "text": str, "number": float, "float": float,
    "integer": int, "int": int, "boolean": bool, "bool": bool,
    "array": list[Any], "list": list[Any], "object": dict[str, Any],
}  # fmt: skip


def parameters_of(fields: Mapping[str, Any], owner: str) -> dict[str, Parameter]:
    return {name: _parameter(spec, f"{owner}: {name!r}") for name, spec in fields.items()}


def shape_of(fields: Any, owner: str) -> Shape:
    from retinue.runtime.shapes.schema import Shape, Signature

    if isinstance(fields, Mapping):
        return Signature(parameters_of(fields, owner), owner)
    return Shape(fields, owner)


def _parameter(spec: Any, where: str) -> Parameter:
    if isinstance(spec, Parameter):
        return spec
    if not isinstance(spec, Mapping):
        return Parameter(_annotation(spec, where))
    if unknown := spec.keys() - {"type", "description", "optional", "enum"}:
        raise ConfigError(
            f"{where} has {', '.join(sorted(unknown))}. Use type, description, optional or enum."
        )
    annotation = _annotation(spec.get("type", "string"), where)
    if "enum" in spec:
        if not isinstance(spec["enum"], list | tuple) or not spec["enum"]:
            raise ConfigError(f"{where} needs a list for its enum, such as [small, large].")
        annotation = Literal[tuple(spec["enum"])]
    description = str(spec.get("description", ""))
    if str(spec.get("optional", False)).lower() in ("true", "yes", "on", "1"):
        return Parameter(annotation | None, description, None)
    return Parameter(annotation, description)


def _annotation(spec: Any, where: str) -> Any:
    if isinstance(spec, list) and len(spec) == 1:
        return list[_annotation(spec[0], where)]  # type: ignore[misc]
    if not isinstance(spec, str | list):
        return spec
    name = str(spec).strip().lower()
    if name.endswith("[]") and name != "[]":
        return _annotation([name[:-2]], where)
    if name not in TYPES:
        raise ConfigError(
            f"{where} has the type {spec!r}. Use string, number, integer, boolean, object, array, "
            "or a list such as string[]."
        )
    return TYPES[name]
