"""A definition as an agent that has no tools yet."""

from typing import Any

from retinue.definitions import Definition
from retinue.errors import ConfigError
from retinue.models import Model
from retinue.runtime.agent import Agent
from retinue.runtime.fields import Fields
from retinue.skills.substitution import substitute, variables_of


def model_of(definition: Definition) -> str | None:
    """Of a list of choices, the first."""
    if definition.model_ignored:
        return None
    return definition.model[0] if isinstance(definition.model, list) else definition.model


def typed_fields(definition: Definition, key: str) -> dict[str, Any] | None:
    """Other products use `inputs` and `output` for prose, which is no schema and is passed over."""
    value = definition.fields.get(key)
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = {name: spec for item in value for name, spec in _named(item).items()}
    if isinstance(value, dict):
        return value
    if value:
        cause = f"`{key}` is ignored, since it is not a map of names to types."
        definition.report("warning", key, cause, "Write lines such as `price: number` under it.")
    return None


def _named(item: dict[str, Any]) -> dict[str, Any]:
    """`- name: price` with its `type` beside it, or `- price: number`."""
    if "name" in item and len(item) > 1:
        return {str(item["name"]): {key: value for key, value in item.items() if key != "name"}}
    return item


def agent_from(
    definition: Definition,
    body: str,
    model: str | Model | None = None,
    inputs: Fields | None = None,
    output: Any = None,
) -> Agent[Any]:
    try:
        return Agent(
            definition.name,
            substitute(body, definition, variables_of(definition)),
            description=definition.description or "",
            model=model or model_of(definition),
            inputs=inputs or typed_fields(definition, "inputs"),
            output=output or typed_fields(definition, "output"),
            output_key=definition.text("output-key"),
        )
    except ConfigError as error:
        key = "inputs" if str(error).startswith("The inputs") else "output"
        definition.report("error", key, str(error))
        raise ConfigError(f"{definition.path}:{definition.lines.get(key, 1)}: {error}") from None
