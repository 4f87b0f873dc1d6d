"""The subset of JSON Schema to which providers can hold an answer."""

from typing import Any

from retinue.messages import Json

_KEPT = ("type", "description", "enum", "const")


def strict_schema(schema: Json) -> Json | None:
    """Closed objects with every field required; None if the type cannot be put that way.

    Bounds and formats are left out. The prompt still states them, and validation checks them.
    """
    try:
        return _strict(schema) if schema.get("type") == "object" else None
    except ValueError:
        return None


def _strict(schema: Any) -> Json:
    if "$ref" in schema:
        return {"$ref": schema["$ref"]}
    strict = {key: schema[key] for key in _KEPT if key in schema}
    if options := schema.get("anyOf") or schema.get("oneOf"):
        strict["anyOf"] = list(map(_strict, options))
    elif schema.get("type") == "object":
        if not schema.get("properties") or schema.get("additionalProperties"):
            raise ValueError("an open object")
        properties = {name: _strict(inner) for name, inner in schema["properties"].items()}
        strict |= {"properties": properties, "required": list(properties)}
        strict["additionalProperties"] = False
    elif schema.get("type") == "array":
        strict["items"] = _strict(schema.get("items", {}))
    elif "type" not in schema:
        raise ValueError("any value")
    if definitions := schema.get("$defs"):
        if "#/$defs/" in str(definitions):
            raise ValueError("it may be recursive")
        strict["$defs"] = {name: _strict(inner) for name, inner in definitions.items()}
    return strict
