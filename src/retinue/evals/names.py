"""Refusing unknown names in what a case forbids, since a misspelt one would pass for ever."""

from collections.abc import Sequence

from retinue.errors import ConfigError
from retinue.evals.cases import Case
from retinue.project import Project
from retinue.runtime.agent import Agent
from retinue.runtime.extension import Tool, Toolset
from retinue.runtime.names import choices


def check_names(project: Project, cases: Sequence[Case]) -> None:
    team = project.team
    members = [*team.pool.values(), *(project.agent(name) for name in {c.agent for c in cases})]
    tools: dict[str, Tool] = {}
    seen = set()
    for member in members:  # It grows, as agents and toolsets give theirs.
        if member not in seen:
            seen.add(member)
            if isinstance(member, Toolset):
                members += member.tools()
            else:
                tools.setdefault(member.name, member)
            if isinstance(member, Agent):
                members += [*member.toolbox.all.values(), *member.transfers]
    known = {*tools, *team.agent_files, *team.skill_files, *(s.name for s in team.skills)}
    known |= {"transfer_to_agent", "exit_loop", *(a.name for a in project.code.sub_agents)}
    for case in cases:
        never = [*case.deny, *(calls for calls in case.expect.calls if calls.times == 0)]
        for name in (*case.expect.not_uses, *(pattern.tool for pattern in never)):
            _need(case, name, known, "a tool, skill or agent here")
        for pattern in never:
            fields = (
                tools[pattern.tool].parameters.get("properties") if pattern.tool in tools else ()
            )
            for name in pattern.arguments if fields else ():
                _need(case, name, set(fields or ()), f"an argument of {pattern.tool}")


def _need(case: Case, name: str, known: set[str], what: str) -> None:
    if name not in known:
        raise ConfigError(
            f"{case.source}: {case.name!r}: {name!r} is not {what}. {choices(name, sorted(known))}"
        )
