"""One reader for the files of Claude Code, Copilot, OpenCode, Gemini CLI and Codex."""

import os
import re
import tomllib
from typing import Any

from retinue.definitions.framing import Unreadable, frame, read_text
from retinue.definitions.header import Header, parse_header
from retinue.definitions.keys import FLAGS, NAME_LISTS, TOOL_LISTS, misspelt_restriction
from retinue.definitions.record import Definition, Kind
from retinue.definitions.tool_lists import as_list
from retinue.errors import ConfigError

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def is_skill_file(name: str) -> bool:
    return name.lower() == "skill.md"


def read_definition(path: str, kind: Kind | None = None) -> Definition:
    """Read a skill or agent file's header into a `Definition`.

    It never raises: a file that cannot be read has an error among its problems, and no tools.
    """
    folder, file = os.path.split(path)
    in_folder = is_skill_file(file)
    if in_folder:
        name = os.path.basename(folder if os.path.isabs(folder) else os.path.abspath(folder))
    else:
        name = re.sub(r"(?i)(\.agent|\.chatmode)?\.(md|markdown|toml)$", "", file)
    kind = kind or ("skill" if in_folder else "agent")
    command = kind == "skill" and not in_folder
    definition = Definition(kind=kind, path=path, name=name, command=command)
    try:
        _read_header(definition)
        _interpret(definition)
    except Unreadable as failure:
        definition.problems.append(failure.problem)
    if definition.error:
        definition.tools = []
        definition.inherits_tools = False
    return definition


def read_body(definition: Definition) -> str:
    """The file's body as it is now."""
    try:
        text = read_text(definition.path, [])
        if _is_toml(definition):
            return str(_parse_toml(text).get("developer_instructions", "")).strip()
        return frame(text).body
    except Unreadable as failure:
        raise ConfigError(definition.describe(failure.problem)) from None


def _is_toml(definition: Definition) -> bool:
    return definition.path[-5:].lower() == ".toml"


def _parse_toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        line = re.search(r"line (\d+)", str(error))
        cause = f"It is not valid TOML: {error}."
        raise Unreadable(
            int(line[1]) if line else text.count("\n") + 1, cause, "Mend that line."
        ) from None


def _read_header(definition: Definition) -> None:
    text = read_text(definition.path, definition.problems)
    if not text or text.isspace():
        raise Unreadable(1, "It is empty.", "Write it, or delete it.")
    if _is_toml(definition):
        header = Header(definition.problems)
        for key, value in _parse_toml(text).items():
            if key != "developer_instructions":
                found = re.search(rf"(?m)^\s*\[*{re.escape(key)}\b", text)
                line = text.count("\n", 0, found.end()) + 1 if found else 1
                header.add(key, value if isinstance(value, dict | list) else str(value), line)
    else:
        framed = frame(text)
        header = parse_header(framed.header, framed.header_line, definition.problems)
    definition.fields = header.fields
    definition.lines = header.lines


def _interpret(definition: Definition) -> None:
    fields = definition.fields
    if not definition.command:
        definition.name = " ".join((definition.text("name") or "").split()) or definition.name
    definition.description = (definition.text("description") or "").strip() or None
    if definition.description is None:
        cause = "It has no description, so a model cannot tell when to use it."
        definition.report("note" if definition.command else "warning", "name", cause, "Add one.")
    for key, value in fields.items():
        if key in FLAGS:
            fields[key] = _flag(definition, key, value)
        elif key in NAME_LISTS and (names := as_list(value)) is not None:
            fields[key] = names
        elif meant := misspelt_restriction(key):
            _misspelt(definition, key, meant)
    model = fields.get("model")
    if model and isinstance(model, str | list):
        definition.model = model.strip() if isinstance(model, str) else list(map(str, model))
    _read_tools(definition)
    _read_denials(definition)


def _flag(definition: Definition, key: str, value: Any) -> bool:
    flag = _BOOLEANS.get(str(value).strip().lower())
    if flag is None:
        cause = f"`{key}` is {value!r}, so it was taken as {str(FLAGS[key]).lower()}."
        definition.report("warning", key, cause, "Write true or false.")
    return FLAGS[key] if flag is None else flag


def _misspelt(definition: Definition, key: str, meant: str) -> None:
    """Report a misspelt restriction as an error, since ignoring it would widen access."""
    if meant in definition.fields or (
        meant == "permission" and "deny" not in str(definition.fields[key])
    ):
        return
    definition.report("error", key, f"`{key}` is not a field.", f"Write `{meant}`.")


def _read_tools(definition: Definition) -> None:
    order = TOOL_LISTS if definition.kind == "agent" else TOOL_LISTS[::-1]
    keys = [key for key in order if key in definition.fields]
    if not keys:
        return
    key = keys[0]
    value = definition.fields[keys[0]]
    definition.lines["tools"] = definition.lines[key]
    if len(keys) > 1:
        cause = f"`{keys[1]}` is ignored, since `{key}` is given too."
        definition.report("warning", key, cause, "Keep one.")
    switches = value if isinstance(value, dict) else {}
    settings = {name: _BOOLEANS.get(str(on).lower()) for name, on in switches.items()}
    if settings and None not in settings.values():  # OpenCode's switches, over every tool.
        definition.tools = [name for name, on in settings.items() if on]
        definition.inherits_tools = settings.pop("*", True) is True
        definition.denied_tools += [name for name, on in settings.items() if not on]
        return
    definition.tools = as_list(value)
    definition.inherits_tools = False
    if definition.tools is None:
        definition.tools = []
        mend = "Write a list, such as `Read, Grep`."
        definition.report("warning", key, f"`{key}` cannot be read, so it gives no tools.", mend)


def _read_denials(definition: Definition) -> None:
    fields = definition.fields
    if "disallowedTools" in fields:
        denied = as_list(fields["disallowedTools"])
        if denied is None:
            line = definition.lines["disallowedTools"]
            raise Unreadable(line, "`disallowedTools` cannot be read.", "Write a list of tools.")
        definition.denied_tools += denied
    permission = fields.get("permission")
    if isinstance(permission, dict):
        definition.denied_tools += [name for name, rule in permission.items() if rule == "deny"]
    elif permission == "deny":
        definition.denied_tools.append("*")
