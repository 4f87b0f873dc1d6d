"""Calls and requests as lines of text."""

import json
import shlex
from collections.abc import Iterator

from retinue.cli.terminal import one_line
from retinue.events import Request
from retinue.messages import Json, Usage, as_text
from retinue.tree import Node

SIGNS = {"done": "✓", "running": "•", "waiting": "?", "denied": "⊘", "cancelled": "⊘"}
COLOURS = {"done": "green", "running": "cyan", "waiting": "yellow", "cancelled": "yellow"}


def tree_lines(node: Node, first: str = "", rest: str = "") -> Iterator[tuple[str, Node]]:
    """Each node with the branches that lead to it."""
    yield first, node
    for number, child in enumerate(node.children, 1):
        last = number == len(node.children)
        yield from tree_lines(
            child, rest + ("└ " if last else "├ "), rest + ("  " if last else "│ ")
        )


def details(node: Node) -> str:
    parts = [] if node.kind == "turn" else [brief_arguments(node.arguments)]
    parts += [f"⇢ {one_line(speaker, 60)}" for speaker in node.speakers]
    if node.background:
        parts.insert(0, "(background)")
    if node.outcome and (node.kind != "turn" or node.status != "done"):
        parts.append(f"→ {one_line(node.outcome.text, 90)}")
    if node.usage.requests:
        parts.append(f"[{one_line(node.model, 60)}, {tokens(node.usage)}, {dollars(node.cost())}]")
    return " ".join(filter(None, parts))


def plain_line(branches: str, node: Node) -> str:
    sign = SIGNS.get(node.status, "✗")
    return f"{branches}{sign} {one_line(node.name, 60)} {details(node)}".rstrip()


def brief_arguments(arguments: Json) -> str:
    pairs = (f"{name}={one_line(as_text(value), 50)}" for name, value in arguments.items())
    return one_line(", ".join(pairs), 110)


def tokens(usage: Usage) -> str:
    return f"{usage.input_tokens:,} in, {usage.output_tokens:,} out"


def dollars(cost: float | None) -> str:
    return "cost unknown" if cost is None else f"${cost:.4f}"


def describe(request: Request) -> str:
    """Describe a request in full, since this is what the operator approves.

    Each value stays on its own line.
    """
    agent = one_line(request.agent, 100)
    tool = one_line(request.tool, 100)
    if request.kind == "question":
        return f"{agent} asks: {request.message}"
    head = {
        "approval": f"{agent} wants to call {tool}:",
        "unknown-outcome": f"It is not known whether this call of {tool} by {agent} took effect:",
    }[request.kind]
    lines = [
        f"  {one_line(name, 100)}: {json.dumps(value, ensure_ascii=False)}"
        for name, value in request.arguments.items()
    ]
    return "\n".join(filter(None, [head, *lines, request.message]))


def commands_for(request: Request, session: str, store: str | None) -> str:
    target = shlex.join([session, request.id, *(["--store", store] if store else [])])
    ways = {
        "approval": [f"approve {target}", f"deny {target} --reason '...'"],
        "question": [f"answer {target} '...'", f"deny {target}"],
        "unknown-outcome": [
            f"approve {target}        # run it again",
            f"answer {target} '...'   # it took effect, with this result",
            f"deny {target}           # leave it, and tell the model",
        ],
    }
    return "\n".join(f"  retinue {way}" for way in ways[request.kind])
