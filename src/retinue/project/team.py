"""Wiring: files name each other and tools, and become agents."""

import logging
from typing import Any

from retinue.definitions import Definition, read_body
from retinue.definitions.discovery import Finder
from retinue.errors import ConfigError
from retinue.project.modules import Code
from retinue.runtime.agent import Agent
from retinue.runtime.names import choices
from retinue.skills import Skill, Skills
from retinue.skills.agents import agent_from, model_of
from retinue.skills.selection import pool_of, select
from retinue.skills.substitution import substitute, variables_of
from retinue.skills.toolset import FORK_INSTRUCTIONS

log = logging.getLogger("retinue")

MAIN_INSTRUCTIONS = "You are a capable assistant. Use your tools where they help, then answer."


class Team:
    """Builds a project's agents, each on first use."""

    def __init__(self, files: Finder, code: Code, folder: str, *, semantic: bool = False) -> None:
        self.folder = folder
        self.agent_files, self.skill_files = files.named("agent"), files.named("skill")
        skills = {name: Skill.of(file) for name, file in self.skill_files.items() if not file.error}
        skills |= {skill.name: skill for skill in code.skills}
        self.pool = pool_of(code.tools)
        self.skills = _ProjectSkills(self, skills.values(), semantic)
        self.pool.setdefault("Skill", self.skills)
        self._built: dict[tuple[str, str], Agent[Any]] = {}

    def main(self, name: str | None) -> Agent[Any]:
        if name is None:
            return Agent("main", MAIN_INSTRUCTIONS, tools=self.pool.values())
        member = self.pool.get(name)
        if agent := member if isinstance(member, Agent) else self.find(name):
            return agent
        coded = [name for name, member in self.pool.items() if isinstance(member, Agent)]
        known = [*coded, *self.agent_files, *self.skill_files]
        raise ConfigError(f"{self.folder} has no agent named {name!r}. {choices(name, known)}")

    def find(self, name: str) -> Agent[Any] | None:
        """The agent, or else the skill, of that name. One that is broken raises."""
        definition = self.agent_files.get(name)
        if definition is None and name in self.skills:
            skill = self.skills[name]
            return self.build(skill.definition, skill)
        definition = definition or self.skill_files.get(name)
        return self.build(definition) if definition else None

    def build(self, definition: Definition, skill: Skill | None = None) -> Agent[Any]:
        key = (definition.kind, definition.name)
        if key in self._built:
            return self._built[key]
        if error := definition.error:
            raise ConfigError(definition.describe(error))
        body = skill.instructions if skill else read_body(definition)
        agent = agent_from(definition, "\n\n".join([body, *self._preloaded(definition)]))
        self._built[key] = agent  # Before its tools, which may lead back to it.
        try:
            agent.equip(self.tools_for(definition, skill))
        except BaseException:
            del self._built[key]
            raise
        return agent

    def tools_for(self, definition: Definition, skill: Skill | None = None) -> list[Any]:
        pool = self.pool | pool_of(skill.tools if skill else ())
        if skill and definition.inherits_tools:  # It is one skill's agent, not a chooser of skills.
            del pool["Skill"]
        try:
            selection = select(definition, pool, self.find)
        except ConfigError as error:
            line = definition.lines.get("tools", 1)
            raise ConfigError(f"{definition.path}:{line}: {error}") from None
        if dropped := selection.unresolved:
            log.warning(
                f"{definition.path}: {definition.name} goes without {', '.join(dropped)}, which "
                "is no tool, agent or skill here."
            )
        return selection.tools

    def _preloaded(self, definition: Definition) -> list[str]:
        names = definition.fields.get("skills") if definition.kind == "agent" else None
        texts = []
        for name in names if isinstance(names, list) else ():
            if (file := self.skill_files.get(str(name))) and file.error:
                raise ConfigError(file.describe(file.error))
            if str(name) not in self.skills:
                known = choices(str(name), (skill.name for skill in self.skills), most=10)
                log.warning(f"{definition.path}: there is no skill {name} to preload. {known}")
            elif (skill := self.skills[name]).definition.flag("disable-model-invocation"):
                log.warning(
                    f"{definition.path}: {name} is not preloaded, as it is for users alone."
                )
            else:
                variables = variables_of(skill.definition, self.folder)
                text = substitute(skill.instructions, skill.definition, variables, "")
                texts.append(skill.wrap(text))
        return texts


class _ProjectSkills(Skills):
    """Here a forked skill can name an agent to run it, and agents among its tools."""

    def __init__(self, team: Team, skills: Any, semantic: bool) -> None:
        super().__init__(skills, semantic=semantic)
        self._team = team

    def fork(self, skill: Skill) -> Agent[Any]:
        team, definition = self._team, skill.definition
        name = definition.text("agent")
        if name is None or name not in team.agent_files:
            if name:
                log.warning(f"{definition.path}: there is no agent {name}, so a plain one is used.")
            agent = Agent(skill.name, FORK_INSTRUCTIONS, model=model_of(definition))
            agent.equip(team.tools_for(definition, skill))
            return agent
        named = team.build(team.agent_files[name])
        tools = select(definition, pool_of(named.tools)).tools
        model = model_of(definition) or named.model
        return Agent(
            named.name, named.instructions, model=model, tools=tools, hooks=named.own_hooks
        )
