"""The providers, and the models that each has now. The names are from the vendors' SDKs."""

import re
from typing import NamedTuple


class Provider(NamedTuple):
    """A provider's model class, key variables, tiers and current names."""

    where: str
    """The module and class that speak to it."""
    keys: tuple[str, ...] = ()
    tiers: dict[str, str] = {}
    current: str = "(?!)"
    """A pattern for the names that are not retired."""


_OPENAI_CURRENT = r"gpt-(5\.[2456]|[6-9](\.\d)?)(-(astra|sol|terra|luna|mini|pro))?"
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_OPENAI_EFFORTS = {
    r"gpt-[34]|gpt-5.*-chat": "",
    r"gpt-5-pro": "high",
    r"gpt-5.*-pro": "medium high xhigh",
    r"gpt-5(-|$)": "minimal low medium high",
    r"gpt-5\.1": "none low medium high",
    r"gpt-5\.[2-5]": "none low medium high xhigh",
    r"gpt-(5\.6|6-sol|6-luna|6\.1-terra)": "none low medium high xhigh max",
    r"gpt-[6-9]": "low medium high xhigh max",
    r"o\d": "low medium high",
}
"""The efforts that OpenAI's models accept, by a pattern for the name. The first match counts."""
PROVIDERS = {
    "anthropic": Provider(
        "anthropic.AnthropicModel",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        {
            "haiku": "claude-haiku-5-5",
            "sonnet": "claude-sonnet-5-6",
            "opus": "claude-opus-5-6",
            "fable": "claude-fable-5-2",
        },
        r"claude-([a-z]+-[5-9](-\d)?|opus-4-[5-8]|sonnet-4-6|haiku-4-5)(-\d{8})?",
    ),
    "openai": Provider(
        "openai_responses.ResponsesModel",
        ("OPENAI_API_KEY",),
        {"haiku": "gpt-6-luna", "sonnet": "gpt-6.2-sol", "opus": "gpt-6.3-astra"},
        _OPENAI_CURRENT,
    ),
    "gemini": Provider(
        "gemini.GeminiModel",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        {"haiku": "gemini-3.8-flash", "sonnet": "gemini-4-hydrogen", "opus": "gemini-4-argon"},
        r"gemini-(3\.[5-9]|[4-9](\.\d)?)-[a-z-]+",
    ),
    "openrouter": Provider(
        "openai_chat.OpenRouterModel",
        ("OPENROUTER_API_KEY",),
        {
            tier: f"anthropic/claude-{tier}-{version}"
            for tier, version in (("haiku", "5.5"), ("sonnet", "5.6"), ("opus", "5.6"))
        },
    ),
    "openai-chat": Provider(
        "openai_chat.ChatModel",
        (),
        # The newer ones cannot stop reasoning, and so take no tools in this API.
        {"haiku": "gpt-6-luna", "sonnet": "gpt-6.1-terra", "opus": "gpt-6-sol"},
        _OPENAI_CURRENT,
    ),
    "ollama": Provider("ollama.OllamaModel"),
    "local": Provider("local.model.LocalModel"),
    "pydantic-ai": Provider("pydantic_ai.Bridge"),
}


def current_name(provider: str, wanted: str) -> str | None:
    """The provider's model of that tier or name, even as shown in a menu: `Claude Opus 4.7`."""
    if provider not in PROVIDERS:
        return None
    name = re.sub(r"\s*[(\[].*", "", wanted).strip().lower().replace(" ", "-")
    name = name.replace(".", "-") if provider == "anthropic" else name
    known = PROVIDERS[provider]
    return known.tiers.get(name) or (name if re.fullmatch(known.current, name) else None)


def openai_effort(model: str, wanted: str | None) -> str | None:
    """Return the least effort that the model accepts at or above `wanted`, else its most.

    It refuses others.
    """
    accepted = next((v.split() for k, v in _OPENAI_EFFORTS.items() if re.match(k, model)), None)
    if accepted == []:
        return None
    if accepted is None or wanted not in _EFFORTS:
        return wanted
    enough = _EFFORTS[_EFFORTS.index(wanted) :]
    return next((one for one in accepted if one in enough), accepted[-1])
