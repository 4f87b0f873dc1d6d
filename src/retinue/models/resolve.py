"""From a name in a file or a flag to a model, sending data only where the user chose."""

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from retinue.errors import ConfigError, install_hint
from retinue.models.base import Model
from retinue.models.catalogue import PROVIDERS, current_name
from retinue.models.fallback import Fallback

log = logging.getLogger("retinue")

Choice = str | Model | Sequence[str | Model] | Mapping[str, Any]
"""A model; several, to fall back on in order; or a map of `model` and its constructor's options."""
_SLASHED = re.compile(r"(anthropic|openai|google|gemini|ollama|openrouter)/(.+)")


def names_provider(spec: str) -> bool:
    return any(
        part.partition(":")[0] in PROVIDERS or _SLASHED.fullmatch(part)
        for part in map(str.strip, spec.split(","))
    )


def is_known_model(spec: str) -> bool:
    """Whether the name means a model at any provider."""
    inherits = spec.lower() in ("inherit", "default")
    return inherits or names_provider(spec) or any(current_name(p, spec) for p in PROVIDERS)


def build(spec: str, **options: Any) -> Model:
    if slashed := _SLASHED.fullmatch(spec):
        spec = f"{slashed[1].replace('google', 'gemini')}:{slashed[2]}"
    provider, _, name = spec.partition(":")
    if provider not in PROVIDERS or not (name or provider == "local"):
        raise ConfigError(
            f"{spec!r} is not a model. Write provider:name, such as ollama:qwen3. "
            f"The providers are {', '.join(PROVIDERS)}."
        )
    module, _, class_name = PROVIDERS[provider].where.rpartition(".")
    kind = getattr(import_module(f"retinue.models.{module}"), class_name)
    try:
        model: Model = kind(name, **options) if name else kind(**options)
    except TypeError as error:
        raise ConfigError(f"The options for {spec} do not fit: {error}") from None
    return model


def unconfigured_choice() -> str:
    """The model for a session that names none."""
    if spec := os.environ.get("RETINUE_MODEL"):
        return spec
    keys = {key: name for name, provider in PROVIDERS.items() for key in provider.keys}
    for variable, provider in keys.items():
        if os.environ.get(variable):
            spec = f"{provider}:{PROVIDERS[provider].tiers['sonnet']}"
            _say_once(f"No model is named, so using {spec}, since {variable} is set.")
            return spec
    if find_spec("mistralrs"):
        _say_once("No model is named and no key is set, so using the embedded model (local).")
        return "local"
    raise ConfigError(
        f"No model is named. Set one of {', '.join(keys)}; or name a model, such as "
        f"--model ollama:qwen3; or, for the embedded model, {install_hint('local')}."
    )


_said: set[str] = set()


def _say_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        log.warning(message)


class Models:
    """The models of one session."""

    def __init__(
        self, aliases: Mapping[str, Choice], main: Choice | None, default: str | None
    ) -> None:
        self._aliases = aliases
        self._main = main
        self._default = default
        self._built: dict[str, Model] = {}

    @cached_property
    def main(self) -> Model:
        """The main agent's model. Its provider is the session's."""
        for spec in (self._main, self._default):
            if spec and (model := self._explicit(spec, strict=True)):
                break
        else:
            chosen = unconfigured_choice()
            model = self._explicit(chosen, strict=True) or build(chosen)
        bare = next((spec for spec in (self._main, self._default) if spec), None)
        return (
            self._at_provider(bare, model, model)
            if isinstance(bare, str) and not self._explicit(bare)
            else model
        )

    def resolve(self, spec: Choice, caller: Callable[[], Model]) -> Model:
        """Return the model for an agent's choice.

        `caller` is asked only if need be, since a flow at the top may have no model.
        """
        return self._explicit(spec) or self._at_provider(str(spec), caller(), self.main)

    def may_choose(self, spec: str) -> bool:
        """Whether a model may pick this one: an alias, or one at a provider that is in use."""
        chosen = {self.main.provider, *(model.provider for model in self._built.values())}
        providers = {re.split("[:/]", part.strip())[0] for part in spec.split(",")}
        free = providers <= chosen - {"pydantic-ai", "local"} or spec == self.main.name
        return spec in self._aliases or not names_provider(spec) or free

    def _explicit(self, spec: Choice, *, strict: bool = False) -> Model | None:
        """Build the model that a choice names outright.

        None for a tier or a bare name, which means something only at a provider.
        """
        if isinstance(spec, Model):
            return spec
        key = spec if isinstance(spec, str) else ""
        if key in self._built:
            return self._built[key]
        spec = self._aliases.get(key, spec)
        if isinstance(spec, Model):
            model = spec
        elif isinstance(spec, Mapping):
            options = dict(spec)
            model = build(str(options.pop("model", key)), **options)
        elif not isinstance(spec, str) or ("," in spec and names_provider(spec)):
            listed = map(str.strip, spec.split(",")) if isinstance(spec, str) else spec
            model = Fallback(*(self._explicit(one) or build(str(one)) for one in listed))
        elif names_provider(spec) or (strict and re.fullmatch(r"[a-z-]+:\S*", spec)):
            try:
                model = build(spec)
            except ConfigError:
                if strict or not _SLASHED.fullmatch(spec):
                    raise
                return None  # Another product's file names a provider that has no key here.
        else:
            return None
        return self._built.setdefault(key, model) if key else model

    def _at_provider(self, spec: str, caller: Model, main: Model) -> Model:
        spec = str(self._aliases.get(spec, spec))
        if spec.lower() in ("inherit", "default"):
            return caller
        if main.at_vendor and (name := current_name(main.provider, spec)):
            return self._explicit(f"{main.provider}:{name}") or caller
        _say_once(
            f"The model {spec!r} is not a current one at {main.provider}, so {caller.name} is "
            "used in its place. To choose, add it under [models]."
        )
        return caller
