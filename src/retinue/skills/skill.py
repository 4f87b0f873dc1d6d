"""One skill, from a SKILL.md or from code."""

import os
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any, Self

from retinue.definitions import Definition
from retinue.definitions.discovery import SKIPPED, is_inside, locate
from retinue.definitions.reader import is_skill_file, read_body, read_definition
from retinue.errors import ConfigError, ToolError
from retinue.messages import wrapped
from retinue.models import Model
from retinue.runtime.agent import Agent
from retinue.runtime.functions import ToolLike
from retinue.runtime.names import choices
from retinue.runtime.shapes.fields import Fields
from retinue.skills.agents import agent_from, warn_of_project_keys
from retinue.skills.selection import pool_of, select

MAX_RESOURCE = 2**22
MAX_LISTED = 100


class Skill:
    """Instructions for one kind of task.

    Args:
        allowed_tools: All that it may use when it runs as a sub-agent. None allows the whole pool.
        tools: Python tools that appear once it is active.
        resources: Texts that the model may read, by relative path.
    """

    def __init__(
        self,
        name: str,
        description: str,
        instructions: str,
        *,
        allowed_tools: Sequence[str] | None = None,
        tools: Iterable[ToolLike] = (),
        resources: Mapping[str, str] | None = None,
    ) -> None:
        self.definition = Definition(
            kind="skill",
            path="",
            name=name,
            description=description,
            tools=None if allowed_tools is None else list(allowed_tools),
            inherits_tools=allowed_tools is None,
        )
        self.tools = tuple(tools)
        self._instructions = instructions
        self._resources = resources or {}

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, tools: Iterable[ToolLike] = ()) -> Self:
        """Read a skill's folder, its SKILL.md, or a `package:name/folder`."""
        place = locate(os.fspath(path))
        if os.path.isdir(place):
            files = sorted(filter(is_skill_file, os.listdir(place)))
            if not files:
                raise ConfigError(
                    f"{place} has no SKILL.md. For a folder of several skills, use Skills.load."
                )
            place = os.path.join(place, files[0])
        definition = read_definition(place, "skill")
        if error := definition.error:
            raise ConfigError(definition.describe(error))
        return cls.of(definition, tools)

    @classmethod
    def of(cls, definition: Definition, tools: Iterable[ToolLike] = ()) -> Self:
        skill = cls.__new__(cls)
        skill.definition = definition
        skill.tools = tuple(tools)
        skill._resources = {}
        return skill

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def description(self) -> str:
        parts = (self.definition.description, self.definition.text("when_to_use"))
        return " ".join(filter(None, parts))

    @property
    def allowed_tools(self) -> list[str] | None:
        return self.definition.tools

    @property
    def instructions(self) -> str:
        """The skill's text.

        It is read from the file each time, so that thousands of skills hold no bodies.
        """
        return read_body(self.definition) if self.definition.path else self._instructions

    @property
    def folder(self) -> str | None:
        has_folder = self.definition.path and not self.definition.command
        return os.path.dirname(self.definition.path) if has_folder else None

    def as_agent(
        self,
        tools: Iterable[ToolLike] = (),
        *,
        model: str | Model | None = None,
        inputs: Fields | None = None,
        output: Any = None,
    ) -> Agent[Any]:
        """The skill as a sub-agent, which keeps only its `allowed-tools` from the pool `tools`."""
        pool = pool_of([*tools, *self.tools])
        selection = select(self.definition, pool)
        if missing := selection.unresolved:
            raise ConfigError(
                f"The skill {self.name} allows {', '.join(missing)}, which the pool lacks. "
                + choices(missing[0], pool, most=200)
            )
        warn_of_project_keys(self.definition, "hooks")
        agent = agent_from(self.definition, self.instructions, model, inputs, output)
        agent.equip(selection.tools, agent.own_hooks)
        return agent

    def wrap(self, text: str) -> str:
        """Its text as a model is given it: marked as a skill's, with the folder of its files."""
        folder = f' folder="{escape(self.folder)}"' if self.folder else ""
        return wrapped("skill", f'name="{escape(self.name)}"{folder}', text)

    def resources(self) -> list[str]:
        """List its files' relative paths: the first hundred and one, nearest the top first."""
        if self.folder is None:
            return list(self._resources)
        found: list[str] = []
        queue = [self.folder]
        for folder in queue:
            for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
                if entry.name.startswith(".") or entry.name in SKIPPED:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    queue.append(entry.path)
                elif entry.path != self.definition.path:
                    found.append(os.path.relpath(entry.path, self.folder))
                    if len(found) > MAX_LISTED:
                        return found
        return found

    def read_resource(self, relative_path: str) -> str:
        if (path := self.resource_file(relative_path)) is None:
            return self._resources[relative_path]
        with open(path, "rb") as file:
            data = file.read(MAX_RESOURCE + 1)
        if b"\0" in data[:8192] or len(data) > MAX_RESOURCE:
            raise ToolError(f"{relative_path} is not text, or is over 4 MB.")
        return data.decode("utf-8-sig", "replace")

    def resource_file(self, relative_path: str) -> str | None:
        """Return a resource's path, with its links resolved.

        None for one that was given as text.
        """
        if relative_path in self._resources:
            return None
        if self.folder is not None and "\0" not in relative_path:
            root = os.path.realpath(self.folder)
            path = os.path.realpath(os.path.join(root, relative_path.replace("\\", "/")))
            if not is_inside(path, root):
                raise ToolError(f"{relative_path} is outside the folder of the skill {self.name}.")
            hidden = any(part.startswith(".") for part in path[len(root) :].split(os.sep))
            if os.path.isfile(path) and not hidden:  # Such as .env and .git.
                return path
        raise ToolError(
            f"The skill {self.name} has no resource {relative_path}. "
            + choices(relative_path, self.resources())
        )

    def __repr__(self) -> str:
        return f"<Skill {self.name}>"
