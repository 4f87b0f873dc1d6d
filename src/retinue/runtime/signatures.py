"""What a function's signature and docstring say about it."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints

from retinue.errors import ConfigError
from retinue.runtime.context import Context
from retinue.runtime.shapes.parameter import Parameter


def read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The description, and what is said of each parameter, in any of the usual styles."""
    text = inspect.getdoc(function) or ""
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    notes = {p.arg_name: " ".join((p.description or "").split()) for p in parsed.params}
    return (parsed.description or "").strip(), notes


def read_signature(
    function: Callable[..., Any], notes: dict[str, str], owner: str
) -> tuple[dict[str, Parameter], str | None]:
    """The parameters that a model supplies, and the name of the one that takes the context."""
    fixed = function.keywords if isinstance(function, partial) else {}
    parameters = {}
    context_name = None
    for name, declared in signature_of(function).parameters.items():
        if name in fixed or declared.kind in (declared.VAR_POSITIONAL, declared.VAR_KEYWORD):
            continue
        if declared.kind is declared.POSITIONAL_ONLY:
            raise ConfigError(f"{owner} takes {name!r} only by position. Remove the `/`.")
        annotation = Any if declared.annotation is declared.empty else declared.annotation
        annotation = _evaluate(annotation, function, owner)
        if any((get_origin(a) or a) is Context for a in (annotation, *get_args(annotation))):
            context_name = name
        else:
            default = ... if declared.default is declared.empty else declared.default
            parameters[name] = Parameter(annotation, notes.get(name, ""), default)
    return parameters, context_name


def return_type(function: Callable[..., Any], owner: str, default: Any) -> Any:
    """The annotated type of a function's result, or else `default`."""
    annotation = signature_of(function).return_annotation
    if annotation is inspect.Signature.empty:
        return default
    return _evaluate(annotation, function, owner)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """A function's signature, whose annotations may name what only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def _evaluate(annotation: Any, function: Callable[..., Any], owner: str) -> Any:
    """Resolve one annotation alone, so that the others may name types that are not imported."""
    source = inspect.unwrap(function.func if isinstance(function, partial) else function)
    scope = getattr(source if inspect.isroutine(source) else source.__call__, "__globals__", {})
    holder = SimpleNamespace(__annotations__={"it": annotation})
    try:
        return get_type_hints(holder, {"Context": Context} | scope, include_extras=True)["it"]
    except NameError as error:
        raise ConfigError(
            f"{owner} is annotated with {error.name!r}, which its module does not define. "
            "Define or import it at the top level."
        ) from None
