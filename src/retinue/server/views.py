"""A session's events, folded into what a page shows."""

from collections.abc import Sequence

from markdown_it import MarkdownIt

from retinue.events import Event
from retinue.journal import SessionInfo
from retinue.messages import Json
from retinue.session.pages import Page
from retinue.session.result import result_of
from retinue.tree import CallTree, Node

# This preset escapes raw HTML and refuses script links. An image would be a request to anywhere.
_MARKDOWN = MarkdownIt("js-default").disable("image")


def session_view(info: SessionInfo, page: Page) -> Json:
    history = page.history
    turns = list(map(_turn, CallTree(page.events).turns))
    stands = {
        "status": info.status,
        "info": info,
        "seq": history.length,
        "earlier": page.earlier,
        "turns": turns,
    }
    return result_of(info.id, history).to_json() | stands


def call_view(events: Sequence[Event], path: str) -> Json | None:
    if (node := CallTree(events).nodes.get(path)) is None:
        return None
    return _outline(node, 0) | {
        "arguments": node.arguments,
        "result": node.outcome and node.outcome.text,
        "usage": node.total_usage(),
        "cost": node.cost(below=True),
    }


def _turn(turn: Node) -> Json:
    said = turn.said
    if turn.outcome and turn.status == "done" and turn.outcome.text not in said[-1:]:
        said.append(turn.outcome.text)  # A flow's result, or one that a hook changed.
    return {
        "prompt": turn.arguments["prompt"],
        "html": [_MARKDOWN.render(text) for text in said],
        "error": turn.outcome.note if turn.outcome and turn.status != "done" else "",
        "calls": [_outline(node, depth) for depth, node in turn.walk()],
    }


def _outline(node: Node, depth: int) -> Json:
    names = ("path", "name", "kind", "status", "started", "finished", "model", "background")
    return {name: getattr(node, name) for name in names} | {"depth": depth}
