"""The permission rules and hooks in Claude Code's settings files, and in plugins."""

import logging
import os
from typing import Any

import msgspec

from retinue.definitions.discovery import read_json, read_manifest
from retinue.errors import ConfigError
from retinue.permissions.policy import MODES, parse_rules
from retinue.project.settings import Rules
from retinue.project.trust import restrict_rules
from retinue.workspace.command_hooks import CommandHooks, scripts_in

log = logging.getLogger("retinue")


class ClaudeSettings:
    """The rules, hooks and extra folders in Claude Code's settings files.

    Their other keys are for Claude Code, and are passed over.
    """

    def __init__(self, base: str, trusted: bool, ignored: list[str]) -> None:
        self._base = base
        self._ignored = ignored
        self.rules: list[tuple[Rules, str]] = []
        """The sets of rules, each with the folder to which its paths are relative."""
        self.hooks: list[CommandHooks] = []
        self.folders: list[str] = []
        self.scripts: list[str] = []
        """The project's files that the hooks name, which so run outside the sandbox."""
        home = os.path.realpath(os.path.expanduser("~"))
        for name in ("settings.local.json", "settings.json") if base != home else ():
            self._add(os.path.join(base, ".claude", name), base, trusted)
        self._add(
            os.path.join(home, ".claude", "settings.json"), os.path.join(home, ".claude"), True
        )

    def add_plugin(self, folder: str, trusted: bool) -> None:
        listed = read_manifest(folder).get("hooks")
        if isinstance(listed, dict):
            self._add_hooks(listed.get("hooks", listed), folder, trusted, folder)
        named = [listed] if isinstance(listed, str) else listed if isinstance(listed, list) else []
        for path in {os.path.normpath(f"{folder}/{name}") for name in ("hooks/hooks.json", *named)}:
            if os.path.isfile(path):
                self._add_hooks(read_json(path).get("hooks"), path, trusted, folder)

    def _add(self, path: str, source: str, trusted: bool) -> None:
        if not os.path.isfile(path):
            return
        settings = read_json(path)
        try:
            table = msgspec.convert(settings.get("permissions", {}), dict[str, Any])
            mode = table.get("defaultMode")
            rules = msgspec.convert(table | {"mode": mode if mode in MODES else None}, Rules)
            parse_rules([*rules.ask, *rules.deny], True)
            folders = msgspec.convert(table.get("additionalDirectories", []), list[str])
        except (msgspec.ValidationError, ConfigError) as error:
            raise ConfigError(f"{path}: its permissions cannot be read: {error}") from None
        rules.allow = [rule for rule in rules.allow if _is_allow_rule(rule, path)]
        self.rules.append(
            (rules if trusted else restrict_rules(rules, path, self._ignored), source)
        )
        if trusted:
            self.folders += [os.path.join(self._base, os.path.expanduser(f)) for f in folders]
        elif folders:
            self._ignored.append(f"the additionalDirectories of {path}")
        self._add_hooks(settings.get("hooks"), path, trusted)

    def _add_hooks(self, table: Any, source: str, trusted: bool, plugin: str = "") -> None:
        if table and not trusted:
            self._ignored.append(f"the hooks of {source}")
        elif table:
            self.hooks.append(
                CommandHooks(table, source, self._base, {"CLAUDE_PLUGIN_ROOT": plugin})
            )
            self.scripts += scripts_in(table, plugin or self._base)


def _is_allow_rule(text: str, path: str) -> bool:
    """Whether a text is a valid allow rule; if not, a warning is logged.

    Such files collect rules by the hundred, and leaving an odd one out widens nothing.
    """
    try:
        parse_rules(text, False)
    except ConfigError as error:
        log.warning(f"{path}: {error} It is ignored.")
        return False
    return True
