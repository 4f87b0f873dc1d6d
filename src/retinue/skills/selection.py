"""From a file's tool list to tools. A name that is misread gives nothing, never more."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from retinue.definitions import Definition
from retinue.definitions.dialects import our_names, split_rule
from retinue.definitions.tool_lists import split_outside_parentheses
from retinue.runtime.agent import Agent
from retinue.runtime.extension import Tool, Toolset
from retinue.runtime.functions import ToolLike, as_tool
from retinue.search.found import FOUND

Member = Tool | Toolset
IMPLIED = ("*", "TaskOutput", "TaskStop", "read_skill_resource")
"""Names that need no tool of their own: the last three come with `Task` and `Skill`."""
Pool = Mapping[str, Member]


def pool_of(tools: Iterable[ToolLike]) -> dict[str, Member]:
    pool: dict[str, Member] = {}
    for tool in tools:
        if isinstance(tool, Toolset) and not tool.name:
            pool |= pool_of(tool.tools())
        else:
            member = tool if isinstance(tool, Toolset) else as_tool(tool)
            pool[member.name] = member
    return pool


def delegates(member: Member) -> bool:
    """Whether a tool delegates to agents. Such a tool is given only to an agent that names it."""
    return member.name == "Task" or (isinstance(member, Agent))


@dataclass
class Selection:
    """The tools that a file's list gives, and the entries that named nothing."""

    tools: list[Member] = field(default_factory=list)
    unresolved: list[str] = field(default_factory=list)


def select(
    definition: Definition, pool: Pool, find_agent: Callable[[str], Tool | None] = lambda _: None
) -> Selection:
    """Resolve a file's tool list against a pool.

    A name is a tool first, then what `find_agent` gives, then another product's name.
    """

    def resolve(name: str) -> list[Member]:
        if name in pool:
            return [_without_search(pool[name])]
        if agent := find_agent(name):
            return [agent]
        return [pool[match] for match in matching(name, pool)]

    selection = Selection()
    chosen: dict[str, tuple[Member, list[str | None]]] = {}
    entries = [*(["*"] if definition.inherits_tools else []), *(definition.tools or ())]
    for entry in (word for listed in entries for word in words_of(listed, resolve)):
        name, specifier = split_rule(entry)
        members = resolve(name)
        if not members and name not in IMPLIED:
            selection.unresolved.append(entry)
        for member in members:
            chosen.setdefault(member.name, (member, []))[1].append(specifier)
    for entry in (word for listed in definition.denied_tools for word in words_of(listed, resolve)):
        denied = split_rule(entry)[0]
        for name in list(chosen) if denied == "*" else matching(denied, chosen, widely=True):
            del chosen[name]
    for name, (member, specifiers) in chosen.items():
        limits = [specifier for specifier in specifiers if specifier not in (None, "*")]
        narrowed = member.narrowed(limits) if len(limits) == len(specifiers) else member
        if narrowed is None:
            selection.unresolved += [f"{name}({specifier})" for specifier in specifiers]
        else:
            selection.tools.append(narrowed)
    return selection


def matching(name: str, pool: Mapping[str, object], *, widely: bool = False) -> list[str]:
    """The pool's names that a name, a pattern or another product's name stands for."""
    if name in pool and not widely:
        return [name]
    found = []
    for pattern in (name, *our_names(name)):
        wanted = pattern.lower()
        for own, member in pool.items():
            exact = own.lower() == wanted
            if exact or ("*" in wanted and fnmatchcase(own.lower(), wanted)):
                hidden = isinstance(member, Tool | Toolset) and delegates(member)
                if exact or not hidden:
                    found.append(own)
    return list(dict.fromkeys(found))


def words_of(entry: str, resolve: Callable[[str], object]) -> list[str]:
    """Split an entry at its spaces if each word names a tool.

    In `Read, Write Edit` a comma was forgotten; in `Shed Docs` none was.
    """
    words = split_outside_parentheses(entry, " ")
    if len(words) < 2 or (resolve(split_rule(entry)[0]) and "(" not in entry):
        return [entry]
    return words if all(resolve(split_rule(word)[0]) for word in words) else [entry]


def _without_search(member: Member) -> Member:
    """Return a tool that need not be found by search first, since a list has named it."""
    if isinstance(member, Tool) and member.requires == {FOUND.at(member.name)}:
        member = copy(member)
        member.requires = frozenset()
        member.companion = None
    return member
