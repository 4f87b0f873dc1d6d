"""`retinue init`: a project, a skill, an agent or an example. It never overwrites a file."""

import os
import re
import shlex
from argparse import Namespace
from pathlib import Path

from retinue.cli.terminal import say
from retinue.errors import ConfigError
from retinue.runtime.names import choices

SKILL = """\
---
name: {name}
description: Say what this skill does and when to use it. A model chooses by this line alone.
---

Write the steps to follow here. Files in this folder can be read when they are needed.
"""
AGENT = """\
---
name: {name}
description: Say what this agent is good at and when to hand it a task.
tools: []
---

You are {name}. Write its instructions here, and list the tools that it may use above.
"""


def init(options: Namespace) -> int:
    base = Path(options.folder or ".").expanduser()
    match options.words:
        case ["skill" | "agent" as kind, name] if not options.example:
            if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name) or len(name) > 64:
                raise ConfigError(f"Name it with lower-case letters, digits and hyphens: {name!r}.")
            path = f"skills/{name}/SKILL.md" if kind == "skill" else f"agents/{name}.md"
            _write(base, {path: (SKILL if kind == "skill" else AGENT).format(name=name).encode()})
        case ["skill" | "agent" as kind]:
            raise ConfigError(f"Give it a name, as in: retinue init {kind} reviewer")
        case [] | [_]:
            here = "." if options.folder else options.example or "."
            folder = base / (options.words[0] if options.words else here)
            files = _example(options.example or "starter")
            _write(folder, files)
            say(f"Next: cd {shlex.quote(str(folder))}, and see its README.md.")
        case _:
            raise ConfigError("Write: retinue init [DIR], init skill NAME or init agent NAME.")
    return 0


def _example(name: str) -> dict[str, bytes]:
    package = Path(__file__).parents[1]
    root = package / "examples"  # Where the wheel has them; a checkout has them at its top.
    root = root if root.is_dir() else package.parents[1] / "examples"
    if name not in (known := os.listdir(root)):
        raise ConfigError(f"There is no example named {name!r}. {choices(name, known)}")
    return {
        str(path.relative_to(root / name)): path.read_bytes()
        for path in sorted((root / name).rglob("*"))
        if path.is_file() and path.suffix not in (".pyc", ".jsonl")
    }


def _write(folder: Path, files: dict[str, bytes]) -> None:
    if "README.md" in files and (folder / "README.md").exists():
        files = {name: data for name, data in files.items() if name != "README.md"}
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise ConfigError(
            f"{folder / taken[0]} exists, so nothing was written. Choose another folder."
        )
    try:
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
            say(f"Wrote {folder / name}")
    except OSError as error:
        raise ConfigError(f"{error.filename} cannot be written: {error.strerror}.") from None
