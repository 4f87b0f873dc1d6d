"""What a skill or agent file says."""

from typing import Any, Literal

from msgspec import Struct

Kind = Literal["skill", "agent"]


class Problem(Struct, frozen=True):
    """A mistake or a remark at one line of a file, with how to mend it."""

    severity: Literal["error", "warning", "note"]
    """How serious it is. An error keeps the file from being used."""
    line: int
    cause: str
    mend: str = ""

    def __str__(self) -> str:
        return f"{self.cause} {self.mend}".strip()


class Definition(Struct, kw_only=True):
    """The header of a file. Its body stays on disk until it is used."""

    kind: Kind
    path: str
    name: str
    description: str | None = None
    tools: list[str] | None = None
    """The tool list as the file spells it. None if it has no such field."""
    inherits_tools: bool = True
    denied_tools: list[str] = []
    model: str | list[str] | None = None
    model_ignored: bool = False
    fields: dict[str, Any] = {}
    """The whole header. Keys that we know have their usual spelling, and every scalar is text."""
    lines: dict[str, int] = {}
    problems: list[Problem] = []
    command: bool = False
    """Whether it is a slash command: a skill that is one file, with no folder of its own."""
    plugin: str | None = None
    """The folder of the plugin that it came from."""
    scope: Literal["project", "user", "built-in"] = "project"
    shadowed: bool = False

    @property
    def error(self) -> Problem | None:
        return next((problem for problem in self.problems if problem.severity == "error"), None)

    def report(
        self, severity: Literal["error", "warning", "note"], key: str, cause: str, mend: str = ""
    ) -> None:
        problem = Problem(severity, self.lines.get(key, 1), cause, mend)
        if problem not in self.problems:
            self.problems.append(problem)

    def describe(self, problem: Problem) -> str:
        return f"{self.path}:{problem.line}: {problem}"

    def text(self, key: str) -> str | None:
        value = self.fields.get(key)
        return value or None if isinstance(value, str) else None

    def names(self, key: str) -> list[str]:
        value = self.fields.get(key)
        return list(map(str, value)) if isinstance(value, list) else []

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.fields.get(key)
        return value if isinstance(value, bool) else default
