"""Users' types as JSON Schema and back. pydantic is imported only when this module is."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
import pydantic_core
from pydantic import (
    ConfigDict,
    Field,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
    create_model,
)
from pydantic.json_schema import GenerateJsonSchema

from retinue.errors import ConfigError, ToolError
from retinue.messages import Json, as_text
from retinue.runtime.shapes.misreadings import (
    Outline,
    Place,
    is_boolean_for_number,
    is_wrong_member,
)
from retinue.runtime.shapes.parameter import Parameter

PROBLEMS = 20
"""How many validation problems a model is told of at once."""
# "nan" would slip past a check such as `price > 100`.
_ARGUMENTS = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


_ESSENCE: Json = {
    "mode": "json",
    "by_alias": True,
    "round_trip": True,
    "exclude_unset": True,
    "exclude_defaults": True,
    "warnings": False,
}


class _WithoutTitles(GenerateJsonSchema):
    """A schema generator that omits titles.

    They only repeat the names, and are paid for in every request.
    """

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> Json:
        """Leave out an empty default, which tells a model nothing."""
        made = super().default_schema(schema)
        return {
            key: value for key, value in made.items() if key != "default" or value not in (None, "")
        }


class Shape:
    """A type that a model must write."""

    def __init__(self, annotation: Any, owner: str) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            self.schema: Json = self._adapter.json_schema(schema_generator=_WithoutTitles)
        except PydanticUserError as error:
            raise _unfit(owner, error) from None
        for named in (self.schema, *self.schema.get("$defs", {}).values()):
            named.pop("title", None)
        self.outline = Outline(self.schema)

    def parse(self, text: str | bytes) -> Any:
        """Parse and validate JSON text.

        Raises `ToolError`, with what the model needs to put it right.
        """
        try:
            if self.outline.may_misread(text):
                return self._parse_with_care(text)
            return self._adapter.validate_json(text)
        except ValidationError as error:
            problems = error.errors(include_url=False)
            if len(problems) > PROBLEMS:  # Unknown keys must not crowd out the cause.
                problems.sort(key=lambda problem: problem["type"] == "extra_forbidden")
            raise _told([(problem["loc"], problem["msg"]) for problem in problems]) from None

    def load(self, value: Any) -> Any:
        return self.parse(msgspec.json.encode(value))

    def canonical(self, value: Any, written: Any) -> Any:
        """A value as JSON; or as it was written, if a dump would not read back the same."""
        with suppress(ToolError, ValueError):
            if self.load(dumped := self.dump(value)) == value:
                return dumped
        return written

    def essence(self, written: Json) -> Any:
        """Arguments in one spelling: as they are read, and without those at their defaults."""
        for given in (written, {key: one for key, one in written.items() if one is not None}):
            with suppress(ValueError):
                value = self._adapter.validate_json(msgspec.json.encode(given))
                dumped = self._adapter.dump_python(value, **_ESSENCE)
                # A dump can lose something, as that of a secret does.
                is_whole = self._adapter.validate_json(msgspec.json.encode(dumped)) == value
                return with_whole_numbers(dumped if is_whole else given)
        return with_whole_numbers(written)

    def dump(self, value: Any) -> Any:
        return self._adapter.dump_python(value, mode="json", by_alias=True, round_trip=True)

    def _parse_with_care(self, text: str | bytes) -> Any:
        extra: Literal["forbid"] | None = None
        places = self._places(text, extra)
        if any(map(is_wrong_member, places)):
            extra = "forbid"  # Now only the member that was meant can fit, or its error is told.
            places = self._places(text, extra)
        if problems := [
            (place.path, f"Input should be a number, not {as_text(place.written)}")
            for place in filter(is_boolean_for_number, places)
        ]:
            raise _told(problems)
        return self._adapter.validate_json(text, extra=extra)

    def _places(self, text: str | bytes, extra: Literal["forbid"] | None) -> list[Place]:
        """List the places in the text, each with what it was read as.

        It dumps a value of its own, since a dump uses up an iterable.
        """
        value = self._adapter.validate_json(text, extra=extra)
        read = None
        with suppress(ValueError):  # The schema alone judges what cannot be dumped.
            read = self._adapter.dump_python(value, mode="json", by_alias=True, warnings=False)
        return list(self.outline.places(pydantic_core.from_json(text), read))


class Signature(Shape):
    """The shape of named parameters.

    Fields get neutral names, since a model class reserves some.
    """

    def __init__(self, parameters: Mapping[str, Parameter], owner: str) -> None:
        self._names = list(parameters)
        fields: dict[str, Any] = {}
        for number, (name, parameter) in enumerate(parameters.items()):
            described: Json = (
                {"description": parameter.description} if parameter.description else {}
            )
            field = Field(alias=name, **described)
            fields[f"p{number}"] = (Annotated[parameter.annotation, field], parameter.default)
        try:
            model = create_model("Arguments", __config__=_ARGUMENTS, **fields)
        except PydanticUserError as error:
            raise _unfit(owner, error) from None
        super().__init__(model, owner)

    def parse(self, text: str | bytes) -> dict[str, Any]:
        return dict(zip(self._names, super().parse(text).__dict__.values(), strict=True))

    def dump(self, value: Any) -> Any:
        return to_json(value)


def to_json(value: Any) -> Any:
    """Convert a value to plain JSON data, as it will read back from the journal.

    Raises `ValueError`.
    """
    return msgspec.json.decode(pydantic_core.to_json(value, inf_nan_mode="strings"))


def with_whole_numbers(value: Any) -> Any:
    """The same JSON data, with 2 in place of 2.0."""
    if isinstance(value, dict):
        return {key: with_whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_whole_numbers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _told(problems: Sequence[tuple[Sequence[str | int], str]]) -> ToolError:
    return ToolError(
        "; ".join(
            f"{'.'.join(map(str, path)) or 'the value'}: {problem}"
            for path, problem in problems[:PROBLEMS]
        )
    )


def _unfit(owner: str, error: PydanticUserError) -> ConfigError:
    return ConfigError(
        f"{owner} uses a type that JSON cannot hold: {error.message.partition('. ')[0]}. Use plain "
        "types, dataclasses or pydantic models, and reach other objects through `ctx.deps`."
    )
