"""What a chat shows: finished parts scroll away, and the rest is redrawn above the input."""

from prompt_toolkit import ANSI, print_formatted_text
from rich.console import Console, Group, RenderableType
from rich.markdown import Markdown
from rich.text import Text

from retinue import events
from retinue.cli.drawing import describe, tree_lines
from retinue.cli.live import tree_line
from retinue.cli.terminal import inert, one_line
from retinue.events import Event, Request
from retinue.runtime.history.records import PINNED
from retinue.tree import CallTree, Node


class View:
    """Renders a session's events for the chat."""

    def __init__(self) -> None:
        self.tree = CallTree()
        self.seen = 0
        self._console = Console(highlight=False, markup=False, emoji=False)
        self._writing: list[str] = []
        self._said: dict[str, str] = {}
        """The last reply of each open turn."""
        self._retry = self._todos = ""

    @property
    def requests(self) -> list[Request]:
        return [node.request for node in self.tree.nodes.values() if node.request]

    @property
    def tasks(self) -> list[Node]:
        return [node for node in self.tree.nodes.values() if node.background]

    def apply(self, event: Event, *, quietly: bool = False) -> None:
        self.tree.apply(event)
        self.seen = event.seq or self.seen
        self._retry = f"{event.reason} Trying again." if isinstance(event, events.Retrying) else ""
        if not event.parent and (parts := self._finished_by(event)) and not quietly:
            self.print(Group(*parts, Text()))
        if isinstance(event, events.SlotSet) and (event.slot, event.key) == (PINNED, "todos"):
            self._todos = event.value[1] if event.path.count("/") == 1 else self._todos

    def print(self, what: RenderableType) -> None:
        print_formatted_text(ANSI("\n".join(self._lines(what))))

    def print_request(self, request: Request) -> None:
        text = Text(inert(describe(request)))
        text.highlight_regex(r"\A.*", "bold yellow")
        text.highlight_regex(r"(?m)^\+.*", "green")
        text.highlight_regex(r"(?m)^-.*", "red")
        self.print(text)

    def live(self, question: str) -> ANSI:
        room = max(self._console.height - 10, 4)
        turns = self.tree.turns
        roots = [turn for turn in turns if not turn.outcome]
        rows = [row for root in roots for row in tree_lines(root)][-(room // 2) :]
        parts: list[RenderableType] = [tree_line(*row) for row in rows]
        if roots and self._todos:
            parts.append(Text(inert(self._todos), "dim"))
        if self._retry:
            parts.append(Text(one_line(self._retry, 200), "yellow"))
        lines = self._lines(Group(*parts))[-room:]
        if self._writing and (left := room - len(lines)):
            lines += self._lines(_markdown("".join(self._writing)[-8000:]))[-left:]
        return ANSI("\n".join([*lines, inert(question)]))

    def _finished_by(self, event: Event) -> list[RenderableType]:
        match event:
            case events.TurnStarted():
                return [Text(f"> {inert(event.prompt)}", "bold cyan")]
            case events.TextDelta():
                self._writing.append(event.text)
            case events.Retrying():
                self._writing.clear()
            case events.ModelReplied():
                self._writing.clear()
                said = self._said[event.path] = event.reply.text
                return [_markdown(said)] if said.strip() else []
            case events.TurnFinished():
                self._writing.clear()
                turn = self.tree.nodes[event.path]
                outcome = event.outcome
                parts: list[RenderableType] = []
                if turn.children:
                    parts += [tree_line(*row) for row in tree_lines(turn)]
                said = self._said.pop(event.path, "")
                if outcome.status != "done":
                    parts.append(Text(inert(outcome.note or outcome.status), "yellow"))
                elif outcome.text != said:  # A flow's result, or one that a hook changed.
                    parts.append(_markdown(outcome.text))
                return parts
        return []

    def _lines(self, what: RenderableType) -> list[str]:
        """Render to styled lines.

        The text is made inert once more, since Markdown can spell a character as an entity.
        """
        return [
            "".join(
                style.render(inert(text)) if style else inert(text) for text, style, _ in line
            ).rstrip()
            for line in self._console.render_lines(what, pad=False)
        ]


def _markdown(text: str) -> Markdown:
    return Markdown(inert(text), hyperlinks=False)
