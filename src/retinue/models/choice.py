"""From a name in a file or a flag to a model, sending data only where the user chose."""

import logging
import os
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from importlib.util import find_spec

from retinue.errors import ConfigError
from retinue.extras import install_hint
from retinue.models.base import Model

log = logging.getLogger("retinue")

PROVIDERS = ("openai-chat", "openrouter", "ollama", "local")
TIERS = {
    "openai-chat": {"haiku": "gpt-5.4-mini", "sonnet": "gpt-5.2", "opus": "gpt-5.2"},
    "openrouter": {
        tier: f"anthropic/claude-{tier}-{version}"
        for tier, version in (("haiku", "4.5"), ("sonnet", "4.6"), ("opus", "4.6"))
    },
}
KEYS = {"OPENAI_API_KEY": "openai-chat", "OPENROUTER_API_KEY": "openrouter"}


def names_provider(spec: str) -> bool:
    return spec == "local" or spec.partition(":")[0] in PROVIDERS


def build(spec: str) -> Model:
    provider, _, name = spec.partition(":")
    if provider == "local":
        from retinue.models.local import DEFAULT, LocalModel

        return LocalModel(name or DEFAULT)
    if provider not in PROVIDERS or not name:
        raise ConfigError(
            f"{spec!r} is not a model. Write provider:name, such as ollama:qwen3. "
            f"The providers are {', '.join(PROVIDERS)}."
        )
    from retinue.models.chat import ChatModel

    return ChatModel(name, provider=provider)


def unconfigured_choice() -> str:
    """The model for a session that names none."""
    if spec := os.environ.get("RETINUE_MODEL"):
        return spec
    for variable, provider in KEYS.items():
        if os.environ.get(variable):
            spec = f"{provider}:{TIERS[provider]['sonnet']}"
            _say_once(f"No model is named, so using {spec}, since {variable} is set.")
            return spec
    if find_spec("mistralrs"):
        _say_once("No model is named and no key is set, so using the embedded model (local).")
        return "local"
    raise ConfigError(
        f"No model is named. Set one of {', '.join(KEYS)}; or name a model, such as "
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
        self, aliases: Mapping[str, str | Model], main: str | Model | None, default: str | None
    ) -> None:
        self._aliases, self._main_spec, self._default = aliases, main, default
        self._built: dict[str, Model] = {}

    @cached_property
    def main(self) -> Model:
        """The main agent's model. Its provider is the session's."""
        spec = self._unalias(self._main_spec)
        if isinstance(spec, Model):
            return spec
        if spec and (names_provider(spec) or re.fullmatch(r"[a-z-]+:\S*", spec)):
            return self._build(spec)
        if self._default:
            model = Models(self._aliases, self._default, None).main
        else:
            default = self._unalias(unconfigured_choice())
            model = default if isinstance(default, Model) else self._build(default or "")
        return self._resolve(spec, model, model)

    def resolve(self, spec: str | Model, caller: Callable[[], Model]) -> Model:
        """`caller` is asked only if need be, since a flow at the top may have no model."""
        own = self._unalias(spec)
        if isinstance(own, Model):
            return own
        if own and names_provider(own):
            return self._build(own)
        return self._resolve(spec, caller(), self.main)

    def may_choose(self, spec: str) -> bool:
        """Whether a model may pick this one: it must send data to no provider that is new."""
        provider = spec.partition(":")[0]
        chosen = {self.main.provider, *(model.provider for model in self._built.values())}
        chosen |= {str(alias).partition(":")[0] for alias in self._aliases.values()}
        return spec in self._aliases or not names_provider(spec) or provider in chosen

    def _resolve(self, spec: str | Model | None, caller: Model, main: Model) -> Model:
        spec = self._unalias(spec)
        if isinstance(spec, Model):
            return spec
        if not spec or spec.lower() in ("inherit", "default"):
            return caller
        if names_provider(spec):
            return self._build(spec)
        if main.at_vendor and (name := TIERS.get(main.provider, {}).get(spec.lower())):
            return self._build(f"{main.provider}:{name}")
        _say_once(
            f"The model {spec!r} is not a current one at {main.provider}, so {caller.name} is "
            "used in its place. To choose, add it under [models]."
        )
        return caller

    def _unalias(self, spec: str | Model | None) -> str | Model | None:
        return self._aliases.get(spec, spec) if isinstance(spec, str) else spec

    def _build(self, spec: str) -> Model:
        return self._built.get(spec) or self._built.setdefault(spec, build(spec))


def is_known_model(spec: str) -> bool:
    """Whether the name means a model at any provider."""
    return names_provider(spec) or spec.lower() in ("inherit", "default", "haiku", "sonnet", "opus")
