"""The tree of agents and calls, and the answer, as they grow."""

import sys
import time
from collections.abc import Iterable

from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from retinue.cli.drawing import COLOURS, SIGNS, details, tree_lines
from retinue.cli.terminal import inert, one_line
from retinue.events import Event, ModelReplied, Retrying, TextDelta
from retinue.tree import CallTree, Node


class LiveView:
    """The live display of a running turn.

    It is drawn only between events and ticks, on the event loop's thread.
    """

    def __init__(self, earlier: Iterable[Event]) -> None:
        self._tree = CallTree(earlier)
        self._turn: Node | None = None
        """The turn that last did something."""
        self._answer: list[str] = []
        self._retry = ""
        self._spinner = Spinner("dots", style="cyan")
        self._console = Console(file=sys.stderr, highlight=False)
        self._live = Live(self, console=self._console, transient=True, auto_refresh=False)

    def start(self) -> None:
        self._live.start()

    def apply(self, event: Event) -> None:
        self._tree.apply(event)
        self._turn = self._tree.nodes.get(event.path.partition("/")[0], self._turn)
        self._retry = f"{event.reason} Trying again." if isinstance(event, Retrying) else ""
        if not event.parent and isinstance(event, TextDelta):
            self._answer.append(event.text)
        elif not event.parent and isinstance(event, Retrying | ModelReplied):
            self._answer.clear()
        if isinstance(event, TextDelta | ModelReplied):
            self.start()

    def refresh(self) -> None:
        if self._live.is_started:
            self._live.refresh()

    def stop(self) -> None:
        self._live.stop()

    def print_tree(self) -> None:
        if self._turn and self._turn.children:
            self._console.print(Group(*(tree_line(*row) for row in self._rows()), Text()))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        height = max(console.height - 2, 4)
        latest = "".join(self._answer)[-height * console.width :]
        answer = list(Text(inert(latest)).wrap(console, console.width)) if latest else []
        rows = self._rows()[-max(height - len(answer), height // 3) :]
        yield from (tree_line(*row) for row in rows)
        yield from answer[len(rows) - height :]
        self._spinner.update(text=Text(one_line(self._retry, console.width - 4), "yellow"))
        yield self._spinner

    def _rows(self) -> list[tuple[str, Node]]:
        return list(tree_lines(self._turn)) if self._turn else []


def tree_line(branches: str, node: Node) -> Text:
    seconds = (node.finished or time.time()) - node.started
    return Text.assemble(
        (branches, "dim"),
        (f"{SIGNS.get(node.status, '✗')} ", COLOURS.get(node.status, "red")),
        (one_line(node.name, 60), "bold" if node.kind in ("turn", "agent") else ""),
        (f" {seconds:.0f}s" if seconds >= 1 else "", "cyan"),
        (f" {details(node)}", "dim"),
        no_wrap=True,
        overflow="ellipsis",
    )
