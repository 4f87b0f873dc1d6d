"""A project's Python files."""

import ast
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from retinue.delegation.registry import SubAgent
from retinue.errors import ConfigError
from retinue.runtime.agent import Agent
from retinue.runtime.extension import Hook, Tool, Toolset
from retinue.skills import Skill


@dataclass
class Code:
    """What the modules define at their top level."""

    tools: list[Tool | Toolset] = field(default_factory=list)
    skills: list[Skill] = field(default_factory=list)
    hooks: list[Hook] = field(default_factory=list)
    sub_agents: list[Agent[Any] | SubAgent] = field(default_factory=list)
    deps: Callable[[str | None], Any] | None = None
    """Builds a session's `deps` from its owner."""
    files: list[str] = field(default_factory=list)
    """Every module that loading them imported."""


def default_modules(base: str) -> list[str]:
    """Return the default tool modules: tools.py, if it mentions retinue.

    Many repositories have a tools.py that has nothing to do with us.
    """
    path = os.path.join(base, "tools.py")
    if not os.path.isfile(path):
        return []
    with open(path, "rb") as file:
        return ["tools.py"] if b"retinue" in file.read(2**20) else []


def load_code(paths: list[str]) -> Code:
    code = Code()
    names = dict[str, object]()
    before = set(sys.modules)
    for path in paths:
        module = import_file(path)
        code.hooks += getattr(module, "HOOKS", ())
        code.deps = getattr(module, "DEPS", code.deps)
        for value in vars(module).values():
            if isinstance(value, Skill) and value not in code.skills:
                code.skills.append(value)
            elif isinstance(value, Tool | Toolset) and value not in code.tools:
                if value.name and names.setdefault(value.name, value) is not value:
                    raise ConfigError(f"{path}: two tools are named {value.name!r}. Rename one.")
                code.tools.append(value)
            elif hasattr(type(value), "run_task") and value not in code.sub_agents:
                code.sub_agents.append(value)
    files = (getattr(sys.modules[name], "__file__", None) for name in sys.modules.keys() - before)
    code.files = [
        file for file in files if file and not file.startswith((sys.prefix, sys.base_prefix))
    ]
    return code


def import_file(path: str) -> ModuleType:
    """Import it as a script's neighbour would be, so that it can import those beside it."""
    name = os.path.splitext(os.path.basename(path))[0]
    while name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) == path:
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None or not os.path.isfile(path):
        raise ConfigError(f"{path} is not a Python file. Check `tools` in retinue.toml.")
    sys.path.append(folder := os.path.dirname(path))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == path]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        raise ConfigError(f"{path}:{line}: {type(error).__name__}: {error}") from error
    finally:  # Else any file that an agent wrote there could pass for a missing optional module.
        sys.path.reverse()
        sys.path.remove(folder)
        sys.path.reverse()
    return module


def declared_names(path: str) -> set[str]:
    """The tools and agents that a file seems to define, found without running it."""
    try:
        with open(path, "rb") as file:
            tree = ast.parse(file.read(2**22))
    except OSError, SyntaxError, ValueError, RecursionError:
        return set()
    names = set()
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(decorator_list=[_, *_])
                | ast.AsyncFunctionDef(decorator_list=[_, *_])
            ):
                names.add(node.name)
            case ast.keyword(arg="name", value=ast.Constant(value=str(name))):
                names.add(name)
            case ast.Call(
                func=ast.Name(id="Agent" | "Skill" | "sequence" | "parallel" | "loop"),
                args=[ast.Constant(str(name)), *_],
            ):
                names.add(name)
            case ast.ImportFrom():
                names.update(alias.name for alias in node.names)
    return names
