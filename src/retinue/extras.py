"""Heavy dependencies are extras, imported on first use."""

from collections.abc import Iterator
from contextlib import contextmanager

from retinue.errors import ConfigError


def install_hint(extra: str) -> str:
    return f'run `pip install ".[{extra}]"` in a checkout of retinue'


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Turn a failed import into an error that names the command that mends it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"This needs retinue's `{extra}` extra ({error.name} is missing): "
            f"{install_hint(extra)}."
        ) from error
