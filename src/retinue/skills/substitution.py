"""Arguments and folders in a body. What only looks like a placeholder stays as written."""

import os
import re
import shlex
from collections.abc import Mapping

from retinue.definitions import Definition

_PLACEHOLDER = re.compile(
    r"(?P<slashes>\\{0,2})\$(?:ARGUMENTS\[(?P<index>\d{1,3})\]|(?P<all>ARGUMENTS)\b"
    r"|(?P<digit>\d)(?![.,]?\d|\w)|(?P<name>[A-Za-z_][\w-]*))"
    r"|\$\{(?P<variable>\w+)\}|\{(?P<base>baseDir)\}"
)
_DIGIT = re.compile(r"\$(\d)(?![.,]?\d|\w)")
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)


def variables_of(definition: Definition, project: str = "", session: str = "") -> dict[str, str]:
    folder = os.path.dirname(definition.path)
    variables = {
        **dict.fromkeys(("CLAUDE_SKILL_DIR", "SKILL_DIR", "baseDir"), folder),
        "CLAUDE_PLUGIN_ROOT": definition.plugin or "",
        "CLAUDE_PROJECT_DIR": project or os.getcwd(),
        "CLAUDE_SESSION_ID": session,
    }
    return {name: value for name, value in variables.items() if value}


def substitute(
    body: str,
    definition: Definition,
    variables: Mapping[str, str],
    arguments: str | None = None,
    *,
    shell: bool = False,
) -> str:
    """Replace the placeholders in a body by arguments and variables.

    It takes one pass, so that nothing in an argument is itself replaced. Positions count from 0.
    For the `shell`, each argument is quoted, and none is appended.
    """
    names = definition.fields.get("arguments")
    names = names if isinstance(names, list) and all(isinstance(n, str) for n in names) else []
    words = _split(arguments or "")
    if shell and arguments is not None:
        words, arguments = list(map(shlex.quote, words)), shlex.join(words)
    positions = _positions(body, definition, len(names))
    used = False

    def fill(match: re.Match[str]) -> str:
        nonlocal used
        if variable := match["variable"] or match["base"]:
            return variables.get(variable, match[0])
        if arguments is None:
            return match[0]
        if match["name"] in names:
            place = names.index(match["name"])
            value = words[place] if place < len(words) else ""
        elif match["all"]:
            value = arguments
        elif match["index"] or (match["digit"] and int(match["digit"]) in positions):
            place = int(match["index"] or match["digit"])
            value = words[place] if place < len(words) else match[0].lstrip("\\")
        else:
            return match[0]
        if match["slashes"] == "\\":
            return match[0][1:]
        used = True
        return match["slashes"] + value

    text = _PLACEHOLDER.sub(fill, body)
    return f"{text}\n\nARGUMENTS: {arguments}" if arguments and not (used or shell) else text


def _split(arguments: str) -> list[str]:
    try:
        return shlex.split(arguments)
    except ValueError:  # An apostrophe.
        return arguments.split()


def _positions(body: str, definition: Definition, declared: int) -> set[int]:
    """Which of `$0` to `$9` are placeholders: an unbroken run, in a skill that takes arguments."""
    takes_arguments = declared or definition.command or "argument-hint" in definition.fields
    if not takes_arguments and not {"0", "1"} <= set(_DIGIT.findall(_CODE.sub("", body))):
        return set()
    present = {int(digit) for digit in _DIGIT.findall(body)}
    positions = set(range(declared)) | {0}
    while (following := max(positions) + 1) in present:
        positions.add(following)
    return positions
