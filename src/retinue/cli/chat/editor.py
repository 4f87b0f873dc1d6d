"""The input line: history, several lines, and completion."""

import re
from collections.abc import Callable, Iterable, Mapping

from prompt_toolkit import ANSI, PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from retinue.cli.terminal import one_line


class Editor(Completer):
    """The chat's input line, which completes commands, agents and the options of a question."""

    def __init__(self, words: Mapping[str, str], earlier: Iterable[str]) -> None:
        """Set up the prompt. `words` maps each `/command` and `@agent` to its description."""
        self._words = words
        self._menu: list[str] | None = None
        self._is_closed = False
        keys = KeyBindings()
        keys.add("escape", "enter")(_new_line)
        keys.add("c-j")(_new_line)
        self._prompt: PromptSession[str] = PromptSession(
            history=InMemoryHistory(list(earlier)),
            completer=self,
            key_bindings=keys,
            erase_when_done=True,
            refresh_interval=0.1,
            reserve_space_for_menu=5,
        )

    async def read(self, above: Callable[[], ANSI], menu: list[str] | None = None) -> str:
        """Read one input. With a `menu`, even an empty one, it is an answer and not a message."""
        self._menu = menu
        return (await self._prompt.prompt_async(above, pre_run=self._begin)).strip()

    def close(self) -> None:
        """End this read with `EOFError`, or the next one if none is under way."""
        self._is_closed = True
        self.leave(EOFError)

    def _begin(self) -> None:
        if self._is_closed:
            self.leave(EOFError)
        elif self._menu:
            self._prompt.default_buffer.start_completion()

    def leave_if_empty(self) -> None:
        """End the read of a message if nothing is typed yet, so that a request can be put.

        Half a message is never taken for its answer.
        """
        if self._menu is None and not self._prompt.default_buffer.text:
            self.leave()

    def leave(self, exception: type[BaseException] | None = None) -> None:
        if (app := self._prompt.app).is_running and not app.is_done:
            app.exit(exception=exception) if exception else app.exit(result="")

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        typed = document.text_before_cursor
        if self._menu is not None:
            yield from (Completion(one, -len(typed)) for one in self._menu if one.startswith(typed))
        elif word := re.search(r"(?:^/|(?<!\S)@)\S*$", typed):
            for name, about in self._words.items():
                if name.startswith(word[0]):
                    yield Completion(name, -len(word[0]), display_meta=one_line(about, 60))


def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")
