"""retinue.toml."""

import os
import re
import tomllib
import unicodedata
from contextlib import suppress
from dataclasses import fields
from typing import Annotated, Any

import msgspec
from msgspec import Struct, field

from retinue.definitions import Problem
from retinue.definitions.framing import Unreadable, read_text
from retinue.errors import ConfigError
from retinue.permissions import Mode, Permissions
from retinue.runtime.limits import Limits
from retinue.runtime.names import choices
from retinue.session.pool import Cluster

FILE = "retinue.toml"


class Rules(Struct):
    """The `[permissions]` table: a mode, and lists of rules."""

    mode: Mode | None = None
    allow: list[str] = []
    ask: list[str] = []
    deny: list[str] = []


class Confinement(Struct):
    """The `[sandbox]` table."""

    enabled: bool = True
    network: bool = False
    readable: list[str] = []
    writable: list[str] = []
    env: list[str] = []


class Settings(Struct):
    """The contents of one retinue.toml."""

    name: str | None = None
    agent: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    model: str | None = None
    tools: list[str] | None = None
    skills: list[str] = []
    agents: list[str] = []
    plugins: list[str] = []
    semantic_search: bool = False
    models: dict[str, str | list[str] | dict[str, Any]] = {}
    limits: dict[str, Any] = {}
    permissions: Rules = field(default_factory=Rules)
    sandbox: Confinement = field(default_factory=Confinement)
    cluster: Cluster | None = None


_LISTS = ("tools", "skills", "agents", "plugins")


def user_folder() -> str:
    import platformdirs

    return platformdirs.user_config_dir("retinue")


def settings_file(folder: str) -> str | None:
    """Find a folder's retinue.toml in any letter case, as it would be found on macOS."""
    with suppress(OSError):
        for name in sorted(os.listdir(folder), reverse=True):
            if name.lower() == FILE:
                return os.path.join(folder, name)
    return None


def read_settings(folder: str) -> Settings:
    """Read a folder's retinue.toml, if it has one.

    A mistake stops start-up, since a setting that is passed over may be one that restricts.
    """
    path = settings_file(folder)
    if path is None:
        return Settings()
    try:
        problems: list[Problem] = []
        table = tomllib.loads(text := read_text(path, problems))
        if problems and "\ufffd" in repr(table):
            raise Unreadable(problems[0].line, "It is not UTF-8.", problems[0].mend)
        _refuse_unknown(table, Settings.__struct_fields__, "setting")
        table |= {key: [table[key]] for key in _LISTS if isinstance(table.get(key), str)}
        for name, section in (
            ("permissions", Rules),
            ("sandbox", Confinement),
            ("cluster", Cluster),
        ):
            if isinstance(table.get(name), dict):
                _refuse_unknown(table[name], section.__struct_fields__, f"setting of [{name}]")
        settings = msgspec.convert(table, Settings)
        if settings.name is not None:
            settings.name = _team_name(settings.name)
        Permissions(**msgspec.structs.asdict(settings.permissions))
        _refuse_unknown(settings.limits, [limit.name for limit in fields(Limits)], "limit")
        Limits(**settings.limits)
        if misplaced := settings.models.keys() & Settings.__struct_fields__:
            raise ConfigError(f"`{min(misplaced)}` is under [models]. Move it to the top.")
    except Unreadable as failure:
        raise ConfigError(f"{path}:{failure.problem.line}: {failure.problem}") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}. {_mend(text, error)}") from None
    except (msgspec.ValidationError, ConfigError) as error:
        raise ConfigError(f"{path}: {error}".replace("`$.", "`")) from None
    return settings


def _team_name(name: str) -> str:
    """The name in one spelling, since a look-alike would lose the team's sessions unawares."""
    if not (name and name.isprintable() and name == name.strip()):
        raise ConfigError(
            f"`name` is empty, or has a stray space or a hidden character: {name!r}. "
            'Write it as in name = "shop".'
        )
    return unicodedata.normalize("NFC", name)


def _refuse_unknown(table: dict[str, Any], known: Any, what: str) -> None:
    for key in table:
        if key not in known:
            raise ConfigError(f"`{key}` is not a {what}. {choices(key.lower(), known)}")


def _mend(text: str, error: Exception) -> str:
    number = re.search(r"line (\d+)", str(error))
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    if re.search("[“”‘’]", line):
        return "Use straight quotes."
    if "\xa0" in line:
        return "That line holds a non-breaking space; retype it."
    return 'Write lines such as `agent = "assistant"`, with text in quotes.'
