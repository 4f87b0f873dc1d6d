"""MCP servers and remote agents, as files name them."""

import logging
import os
from collections.abc import Mapping
from string import Template
from typing import Any

from retinue.definitions import Definition
from retinue.definitions.discovery import read_json, read_manifest
from retinue.errors import ConfigError
from retinue.messages import Json
from retinue.protocols.variables import expand
from retinue.runtime.agent import Agent
from retinue.runtime.extension import Tool

log = logging.getLogger("retinue")

FILE = ".mcp.json"


def servers_in(folder: str) -> Json:
    path = os.path.join(folder, FILE)
    return _unwrapped(read_json(path), path) if os.path.isfile(path) else {}


def servers_of_plugin(folder: str) -> Json:
    manifest = read_manifest(folder)
    servers = servers_in(folder)
    listed = manifest.get("mcpServers") or {}
    servers |= _unwrapped(
        read_json(f"{folder}/{listed}") if isinstance(listed, str) else listed, folder
    )
    prefix = f"plugin_{manifest.get('name') or os.path.basename(folder)}"
    variables = {"CLAUDE_PLUGIN_ROOT": folder}
    return {f"{prefix}_{name}": _rooted(entry, variables) for name, entry in servers.items()}


def _rooted(entry: Any, variables: Mapping[str, str]) -> Any:
    """Fill the plugin's own folder into a server's entry.

    The environment is read later, when the server starts.
    """
    if isinstance(entry, dict):
        return {key: _rooted(value, variables) for key, value in entry.items()}
    if isinstance(entry, list):
        return [_rooted(value, variables) for value in entry]
    return Template(entry).safe_substitute(variables) if isinstance(entry, str) else entry


def _unwrapped(table: Any, source: str) -> Json:
    servers = table.get("mcpServers", table) if isinstance(table, dict) else None
    if not isinstance(servers, dict):
        raise ConfigError(f"{source}: its MCP servers must be a map from their names.")
    return {name: entry for name, entry in servers.items() if not name.startswith("$")}


def start_servers(servers: Json, folder: str) -> list[Tool]:
    if not servers:
        return []
    from retinue.protocols.mcp import Mcp, address_of

    usable = {}
    for name, entry in expand(servers, {"CLAUDE_PROJECT_DIR": folder}).items():
        try:
            address_of(name, entry)
            usable[name] = {"cwd": folder} | entry
        except ConfigError as error:
            log.warning(f"{error} It is left out until you mend it in {FILE} or `mcpServers`.")
    return list(Mcp(usable).tools())


def own_servers(definition: Definition) -> tuple[Json, list[str]]:
    """The servers that a header defines; and those whose tools it asks for, as a list does."""
    listed = definition.fields.get("mcpServers")
    if not isinstance(listed, list):
        return (listed if isinstance(listed, dict) else {}), []
    defined = {name: e for item in listed if isinstance(item, dict) for name, e in item.items()}
    return defined, [*defined, *(item for item in listed if isinstance(item, str))]


def remote_agent(definition: Definition) -> Agent[Any]:
    from retinue.protocols.a2a import RemoteAgent

    if not (url := definition.text("agent_card_url")):
        raise ConfigError(f"{definition.path}: a remote agent needs `agent_card_url`.")
    match expand(definition.fields.get("auth")):
        case None:
            headers = {}
        case {"token": str(token)}:
            headers = {"Authorization": f"Bearer {token}"}
        case {"key": str(key), **rest}:
            headers = {str(rest.get("name", "X-API-Key")): key}
        case _:
            raise ConfigError(
                f"{definition.path}: `auth` needs a `token`, or a `key` and its header's `name`."
            )
    return RemoteAgent(
        definition.name, expand(url), description=definition.description or "", headers=headers
    )
