"""Drawing a team, or what a session ran: as a tree for the terminal, or as Mermaid."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from retinue.delegation.flows import Flow
from retinue.delegation.patterns import Pattern
from retinue.delegation.tasks import Tasks
from retinue.permissions import Permissions
from retinue.runtime.agent import Agent
from retinue.runtime.extension import Hook, Tool
from retinue.skills import Skills
from retinue.tree import CallTree, Node

MOST_TASKS = 20


@dataclass(eq=False)
class Box:
    """One agent, tool or call in a drawing."""

    name: str
    notes: list[str] = field(default_factory=list)
    is_agent: bool = False
    gated: bool = False
    links: list[tuple[str, Box]] = field(default_factory=list)
    """The boxes below it, each with how it is reached; that is empty for a plain call."""

    @property
    def label(self) -> str:
        notes = [*self.notes, "needs approval"] if self.gated else self.notes
        return " ".join(f"{self.name} ({', '.join(notes)})".removesuffix(" ()").split())


def draw(
    subject: Agent[Any] | CallTree,
    format: Literal["tree", "mermaid"] = "tree",
    hooks: Sequence[Hook] = (),
) -> str:
    """Draw a team or a session's calls as text.

    `hooks` are a session's, whose permission rules are shown on the tools that they name.
    """
    roots = (
        list(map(_ran, subject.turns))
        if isinstance(subject, CallTree)
        else [_box(subject, {}, hooks)]
    )
    if format == "mermaid":
        return "\n".join(_mermaid(roots))
    return "\n".join(line for root in roots for line in _tree(root, "", "", set()))


def _box(tool: Tool, known: dict[str, Box], hooks: Sequence[Hook]) -> Box:
    if not isinstance(tool, Agent):
        layers = [hook for hook in hooks if isinstance(hook, Permissions)]
        denied = [rule for layer in layers for rule in layer.deny if rule.names(tool.name)]
        asked = any(rule.names(tool.name) for layer in layers for rule in layer.ask)
        notes = [f"denied: {rule.text}" for rule in denied]
        return Box(tool.name, notes, gated=asked or bool(tool.approval))
    hooks = [*hooks, *tool.hooks]
    if tool.name in known:
        return known[tool.name]
    box = known[tool.name] = Box(tool.name, is_agent=True, gated=bool(tool.approval))
    if tool.model:
        box.notes.append(getattr(tool.model, "name", str(tool.model)))
    if isinstance(tool, Flow):
        box.notes.append(tool.pattern if isinstance(tool, Pattern) else "flow")
        box.links += [("step", _box(step, known, hooks)) for step in tool.steps]
    for member in tool.tools:
        if isinstance(member, Tasks):
            entries = list(member)
            for entry in entries[:MOST_TASKS]:
                agent = entry.get()
                box.links.append(
                    (
                        "task",
                        _box(agent, known, hooks)
                        if isinstance(agent, Agent)
                        else Box(entry.name, is_agent=True),
                    )
                )
            if entries[MOST_TASKS:]:
                box.links.append(("task", Box(f"{len(entries) - MOST_TASKS} more agents")))
        elif isinstance(member, Skills):
            if len(member):
                box.links.append(("", Box("Skill", [f"{len(member)} skills"])))
        else:
            tools = [member] if isinstance(member, Tool) else member.tools()
            box.links += [("", _box(one, known, hooks)) for one in tools]
    box.links += [(f"transfer, then {t.after_turn}", _box(t, known, hooks)) for t in tool.transfers]
    return box


def _ran(node: Node) -> Box:
    name = " → ".join([node.name, *node.speakers])
    box = Box(name, list(filter(None, [node.model, node.status])), node.kind in ("turn", "agent"))
    box.gated = bool(node.request and node.request.kind == "approval")
    box.links = [("background" if child.background else "", _ran(child)) for child in node.children]
    return box


def _tree(box: Box, first: str, rest: str, seen: set[Box]) -> Iterator[str]:
    if box in seen and box.links:
        yield f"{first}{box.label}, as above"
        return
    seen.add(box)
    yield first + box.label
    for number, (how, target) in enumerate(box.links, 1):
        branch, below = ("└ ", "  ") if number == len(box.links) else ("├ ", "│ ")
        tag = f"[{how}] " if how else ""
        yield from _tree(target, rest + branch + tag, rest + below, seen)


def _mermaid(roots: list[Box]) -> Iterator[str]:
    yield "flowchart LR"
    ids = {root: f"n{number}" for number, root in enumerate(roots)}
    for box in (queue := list(roots)):
        opening, closing = (
            ("{{", "}}") if box.gated else ("[", "]") if box.is_agent else ("([", "])")
        )
        label = re.sub(r"[^\w ,.()→-]|_", lambda match: f"#{ord(match[0])};", box.label)
        yield f'  {ids[box]}{opening}"{label}"{closing}'
        for how, target in box.links:
            if target not in ids:
                ids[target] = f"n{len(ids)}"
                queue.append(target)
            arrow = "-.->" if how.startswith("transfer") else "-->"
            yield f"  {ids[box]} {arrow}{f'|{how}|' if how else ''} {ids[target]}"
