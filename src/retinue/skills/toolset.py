"""Skills in a conversation: a catalogue in the prompt, and tools that load them on demand."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property
from html import escape
from typing import Any, Self

from retinue.definitions.discovery import Finder, locate, warn_of_unusable
from retinue.errors import ConfigError, ToolError
from retinue.events import Outcome
from retinue.messages import wrapped
from retinue.permissions import Permissions
from retinue.permissions.governed import DeclaresAccess, HasRoot
from retinue.permissions.rules import Access
from retinue.permissions.secrets import SECRET_NAME
from retinue.runtime.agent import Agent
from retinue.runtime.calls import make_call
from retinue.runtime.context import Context
from retinue.runtime.conversation import Conversation
from retinue.runtime.extension import Call, Hook, NextCall, NextTurn, Tool, Toolset
from retinue.runtime.frame import frame_of
from retinue.runtime.functions import FunctionTool, ToolLike, as_tool
from retinue.runtime.names import choices
from retinue.runtime.slots import Slot
from retinue.search.index import Index
from retinue.search.listing import Listing, listing_of
from retinue.skills.active import ACTIVE
from retinue.skills.agents import denials_of, fork_of, restrictions_of, warn_of_project_keys
from retinue.skills.documents import document_of
from retinue.skills.selection import pool_of, select
from retinue.skills.skill import MAX_LISTED, Skill
from retinue.skills.snippets import pre_approve, render

PAGE = 30_000
_COMMAND = re.compile(r"\s*/([^\s/]+)(?:\s+(.*))?", re.DOTALL)
_TAKEN = Slot("command", bool, "below")
"""Whether some set of skills has taken the message for its command."""


class Skills(Toolset):
    """Skills that an agent may activate. Put it in the agent's `tools`.

    To change the wording override `guidance`; the format, `catalogue`; the tools, `tools`.

    Args:
        pool: The tools from which a `context: fork` skill takes its `allowed-tools`.
        semantic: Search by meaning as well as by words. It needs the `semantic` extra.
        trusted: An active skill's `allowed-tools` need no approval for the rest of the turn.
    """

    name = "Skill"
    _project = ""
    """The folder of the project that it belongs to, if any."""

    def __init__(
        self,
        skills: Iterable[Skill] = (),
        *,
        pool: Iterable[ToolLike] = (),
        semantic: bool = False,
        trusted: bool = False,
    ) -> None:
        self._skills: dict[str, Skill] = {}
        for skill in skills:
            if self._skills.setdefault(skill.name, skill) is not skill:
                raise ConfigError(f"Two skills are named {skill.name!r}. Rename one.")
        self._pool = pool_of(pool)
        self._semantic = semantic
        self._trusted = trusted

    @classmethod
    def load(cls, *sources: str | os.PathLike[str], **options: Any) -> Self:
        """Every skill under these folders or `package:name/folder`s. The first of a name counts."""
        finder = Finder()
        for source in sources:
            place = locate(os.fspath(source))
            if os.path.isdir(os.path.join(place, ".claude-plugin")):
                finder.add_plugin(place)
            finder.add(place, "skills")
        warn_of_unusable(finder.found)
        usable = [found for found in finder.named("skill").values() if not found.error]
        return cls(map(Skill.of, usable), **options)

    def __iter__(self) -> Iterator[Skill]:
        return iter(self._skills.values())

    def __len__(self) -> int:
        return len(self._skills)

    def __contains__(self, name: object) -> bool:
        return name in self._skills

    def __getitem__(self, name: str) -> Skill:
        if name not in self._skills:
            raise ConfigError(f"There is no skill named {name!r}. {choices(name, self._skills)}")
        return self._skills[name]

    def only(self, *names: str) -> Self:
        """Return the subset with these names. An unknown name raises, listing the nearest."""
        return self._holding([self[name] for name in names])

    def attach(self, name: str, *tools: ToolLike) -> Self:
        """The same skills, with Python tools that appear once the named one is active."""
        skill = copy(self[name])
        skill.tools += tools
        return self._holding((self._skills | {name: skill}).values())

    def narrowed(self, specifiers: Sequence[str]) -> Self:
        names = [name.strip().removesuffix(" *") for one in specifiers for name in one.split(",")]
        expanded = [
            match
            for name in filter(None, names)
            for match in (fnmatch.filter(self._skills, name) if "*" in name else [name])
        ]
        return self.only(*expanded)

    def search(self, query: str, count: int = 5, *, every: bool = False) -> list[Skill]:
        """The best skills for a request, among those that a model may use or else `every` one."""
        hidden = 0 if every else len(self._skills) - len(self._offered)
        names = self._index.search(query, count + hidden)
        return [self._skills[name] for name in names if every or name in self._offered][:count]

    def guidance(self) -> str:
        """What the system prompt says of skills."""
        if not self._offered:
            return ""
        text = (
            "Skills are instructions for particular kinds of task. When one fits the request, call "
            f"activate_skill before you start, and follow what it says.\n{self.catalogue()}"
        )
        if self._listing.partial:
            text += (
                f"\nThis list is cut short: it shows {len(self._listing.entries)} of "
                f"{len(self._offered)} skills, with shortened descriptions. Call search_skills to "
                "find the best one for a task."
            )
        return text

    def catalogue(self) -> str:
        return self._listing.as_xml("available_skills", "skill")

    def tools(self) -> Sequence[Tool]:
        if not self._offered:
            return self._attached()
        reader = _Reader(self.read_skill_resource, self._file_access)
        activator = FunctionTool(self.activate_skill)
        activator.kind = "flow"  # A forked skill is a call below this one.
        activator.is_shown_whole = True
        tools: list[Tool] = [activator, reader]
        if self._listing.partial:
            tools.append(FunctionTool(self.search_skills, read_only=True))
        elif sum(map(len, self._offered)) < 500:
            activator.parameters["properties"]["skill_name"]["enum"] = list(self._offered)
        return [*tools, *self._attached()]

    def hooks(self) -> Sequence[Hook]:
        hooks: list[Hook] = [_SlashCommands(self)] if self._skills else []
        denials = {
            skill.name: denials_of(skill.definition)
            for skill in self
            if skill.definition.denied_tools
        }
        return [*hooks, _Disallowed(denials)] if denials else hooks

    async def activate_skill(self, ctx: Context, skill_name: str, arguments: str = "") -> Any:
        """Load a skill's instructions.

        Args:
            arguments: Only for a skill that takes some.
        """
        return await self.activate(ctx, self._for_model(skill_name), arguments)

    def read_skill_resource(
        self, ctx: Context, skill_name: str, relative_path: str, offset: int = 0
    ) -> str:
        """Read one of the files that came with a skill."""
        skill = self._readable(ctx, skill_name)
        text = skill.read_resource(relative_path)
        end = max(offset, 0) + PAGE
        rest = f"\n[Cut. Read on with offset={end}.]" if len(text) > end else ""
        return text[end - PAGE : end] + rest

    def search_skills(self, query: str) -> str:
        """Find skills. Describe the task in a few words."""
        found = {skill.name: skill.description for skill in self.search(query, 8)}
        return listing_of(found).as_xml("skills", "skill") if found else "No skill matches."

    async def activate(self, ctx: Context, skill: Skill, arguments: str) -> Outcome:
        """A skill's text for the conversation; or, if it forks, the answer of its sub-agent."""
        forks = skill.definition.text("context") == "fork"
        first = ACTIVE.get(ctx, skill.name) or ctx.path
        if not forks and not arguments and first != ctx.path:
            return Outcome(f"The skill {skill.name} is already active. Follow its instructions.")
        if not self._project:
            keys = ["hooks", "agent"] if forks else ["hooks"]
            warn_of_project_keys(skill.definition, *keys)
        if self._trusted and not forks:
            pre_approve(ctx, skill.definition)
        body = await self.render(ctx, skill, arguments)
        if forks:
            return await make_call(frame_of(ctx), self.fork(skill), {"context": body})
        if resources := skill.resources():
            more = "\n(and more)" if len(resources) > MAX_LISTED else ""
            listed = "\n".join(map(escape, resources[:MAX_LISTED]))
            body += f"\n\nIts files, for read_skill_resource:\n{listed}{more}"
        text = skill.wrap(body)
        if not ACTIVE.get(ctx, skill.name):  # Only now, since a snippet may have been denied.
            ACTIVE.set(ctx, ctx.path, skill.name)
        Conversation(ctx).pin(f"skill {skill.name}", "This skill is still active", text)
        return Outcome(text)

    async def render(self, ctx: Context, skill: Skill, arguments: str) -> str:
        return await render(ctx, skill.instructions, skill.definition, arguments)

    def fork(self, skill: Skill) -> Agent[Any]:
        """The sub-agent whose task is a forked skill's text."""
        selection = select(skill.definition, self._pool | pool_of(skill.tools))
        return fork_of(skill.definition, selection.tools, restrictions_of(skill.definition))

    @cached_property
    def _offered(self) -> dict[str, Skill]:
        return {
            name: skill
            for name, skill in self._skills.items()
            if not skill.definition.flag("disable-model-invocation")
            and (skill.description or not skill.definition.command)
        }

    @cached_property
    def _listing(self) -> Listing:
        return listing_of({name: skill.description for name, skill in self._offered.items()})

    @cached_property
    def _index(self) -> Index:
        return Index(map(document_of, self), self._semantic)

    def _for_model(self, name: str) -> Skill:
        if skill := self._offered.get(name.lstrip("/")):
            return skill
        raise ToolError(f"You have no skill named {name}. {choices(name, self._offered)}")

    def _readable(self, ctx: Context, name: str) -> Skill:
        active = ACTIVE.get(ctx, name) and name in self._skills
        return self._skills[name] if active else self._for_model(name)

    def _file_access(self, ctx: Context, name: str, relative_path: str) -> Access | None:
        skill = self._readable(ctx, name)
        if not (real := skill.resource_file(relative_path)) or not skill.folder:
            return None
        within = os.path.normpath(relative_path.replace("\\", "/"))
        spelt = os.path.abspath(os.path.join(skill.folder, within))
        parts = f"{within}/{os.path.relpath(real, os.path.realpath(skill.folder))}".split("/")
        aliases = (spelt,) if spelt != real else ()
        root = next(
            (hook.root for hook in frame_of(ctx).hooks.of(HasRoot)), self._project or os.getcwd()
        )
        if any(map(SECRET_NAME.fullmatch, parts)):
            why = f"{real} may hold secrets."
            return Access("read", real, aliases, root, needs="specific", why=why)
        return Access("read", real, aliases, root, free=True)

    def _attached(self) -> list[Tool]:
        locked: dict[object, Tool] = {}
        for skill in self:
            for given in skill.tools:
                for tool in given.tools() if isinstance(given, Toolset) else [given]:
                    own = locked.setdefault(tool, copy(as_tool(tool)))
                    own.requires |= {ACTIVE.at(skill.name)}
        return list(locked.values())

    def _holding(self, skills: Iterable[Skill]) -> Self:
        other = copy(self)
        for cached in ("_offered", "_listing", "_index"):
            other.__dict__.pop(cached, None)
        other._skills = {skill.name: skill for skill in skills}
        return other


class _Reader(FunctionTool[..., str], DeclaresAccess):
    """The tool that reads a skill's files, each of which is judged as Read would judge it."""

    def __init__(
        self, read: Callable[..., str], access: Callable[[Context, str, str], Access | None]
    ) -> None:
        super().__init__(read, read_only=True)
        self._access = access

    def accesses(self, ctx: Context, values: Any) -> Sequence[Access]:
        accesses = list(super().accesses(ctx, values))
        with suppress(ToolError):  # The call says what is wrong, if the skill's own rules let it.
            if file := self._access(ctx, values["skill_name"], values["relative_path"]):
                accesses.append(file)
        return accesses


class _Disallowed(Hook):
    """Puts each call, and all below it, under the `disallowedTools` of the active skills."""

    follows_thread = True

    def __init__(self, by_skill: Mapping[str, Permissions]) -> None:
        self._by_skill = by_skill

    async def tool(self, ctx: Context, call: Call, proceed: NextCall) -> Outcome:
        frame = frame_of(ctx)
        active = [rules for name, rules in self._by_skill.items() if ACTIVE.get(ctx, name)]
        frame.hooks = frame.hooks.plus(active)
        return await proceed(ctx, call)


class _SlashCommands(Hook):
    """Activates a skill when the user's message is `/name arguments`.

    Nothing that a model writes is a command.
    """

    def __init__(self, skills: Skills) -> None:
        self._skills = skills

    async def turn(self, ctx: Context, prompt: str, proceed: NextTurn) -> Outcome:
        command = _COMMAND.fullmatch(prompt)
        conversation = Conversation(ctx)
        is_new_message = conversation.is_main and not conversation.task
        if not (is_new_message and command and (skill := self._find(command[1]))):
            return await proceed(ctx, prompt)
        if not skill.definition.flag("user-invocable", True):
            raise ToolError(f"The skill {skill.name} is for the model alone. Ask in words instead.")
        if _TAKEN.get(ctx):  # Another set of skills has taken it.
            return await proceed(ctx, prompt)
        _TAKEN.set(ctx, True)
        outcome = await self._skills.activate(ctx, skill, (command[2] or "").strip())
        text = outcome.text
        if skill.definition.text("context") == "fork":
            text = wrapped("skill_result", f'status="{outcome.status}"', text)
            text = f"The skill has been run. Give the user its result.\n{text}"
        return await proceed(ctx, f"{prompt.strip()}\n\n{text}")

    def _find(self, typed: str) -> Skill | None:
        """Find a skill by its name.

        Else it goes by its folder's name, or its name without its plugin's, if only one has that.
        """
        if typed in self._skills:
            return self._skills[typed]
        matches = [
            skill
            for skill in self._skills
            if typed in (skill.name.rpartition(":")[2], os.path.basename(skill.folder or ""))
        ]
        return matches[0] if len(matches) == 1 else None
