"""Prices and context windows, from genai-prices. Its table is slow to load, so only on demand."""

from functools import lru_cache
from typing import Any

from retinue.messages import Usage

_FREE = ("local", "ollama")
_THEIR_IDS = {"gemini": "google", "openai-chat": "openai"}


@lru_cache(maxsize=256)
def _listed(model: str) -> tuple[Any, Any] | None:
    from genai_prices.data_snapshot import get_snapshot

    provider, _, name = model.removeprefix("pydantic-ai:").partition(":")
    try:
        return get_snapshot().find_provider_model(
            name, None, _THEIR_IDS.get(provider, provider), None
        )
    except LookupError:
        return None


def window_of(model: str) -> int | None:
    listed = _listed(model)
    return listed[1].context_window if listed else None


def price_of(model: str, usage: Usage) -> float | None:
    """The dollars for one request, since rates depend on its size; None if they are unknown."""
    if model.partition(":")[0] in _FREE or not (usage.input_tokens or usage.output_tokens or model):
        return 0.0
    if (listed := _listed(model)) is None:
        return None
    import genai_prices

    counted = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
    )
    try:
        return float(listed[1].calc_price(counted, listed[0]).total_price)
    except ValueError:  # The server's counts do not add up.
        return None


def total(prices: list[float | None]) -> float | None:
    return None if None in prices else sum(price or 0 for price in prices)
