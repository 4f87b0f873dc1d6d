"""What a case says, and finding and reading the files that hold cases."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from retinue.errors import ConfigError
from retinue.evals.notation import as_written, plain, read_yaml
from retinue.events import Status
from retinue.messages import Json, as_text
from retinue.project import Project
from retinue.runtime.names import choices


class _Part(Struct, rename="kebab", omit_defaults=True, forbid_unknown_fields=True):
    """The base of a case's parts, which have kebab-case keys and refuse unknown ones."""


class Pattern(_Part):
    """Some calls of a tool: those whose arguments include `with`."""

    tool: str
    arguments: Json = field(default={}, name="with")

    def matches(self, tool: str, arguments: Json) -> bool:
        return tool == self.tool and all(
            _fits(wanted, arguments.get(name)) for name, wanted in self.arguments.items()
        )

    def __str__(self) -> str:
        return f"{self.tool} {as_text(self.arguments)}" if self.arguments else self.tool


class Fake(Pattern):
    """A result or an error that stands in for the calls that match."""

    result: Any = "Done."
    error: str | None = None


class Calls(Pattern):
    """An expectation that matching calls are made."""

    times: Annotated[int, Meta(ge=0)] | None = None
    """How many calls must match. The default is at least one."""


class Step(_Part):
    """A recorded reply."""

    text: str = ""
    calls: list[Pattern] = []


class Expect(_Part):
    """What must hold once a case has run."""

    uses: list[str] | None = None
    """The skills and agents that must be used. An empty list means none at all."""
    not_uses: list[str] = []
    calls: list[Calls] = []
    other_effects: bool = True
    output: list[str] = []
    not_output: list[str] = []
    files: dict[str, str | None] = {}
    status: Status = "done"
    max_cost: Annotated[float, Meta(ge=0)] | None = None
    rubric: str | None = None


class Case(_Part, kw_only=True):
    """One test case: its prompts, its set-up and what it expects."""

    name: str = ""
    agent: str | None = None
    prompt: list[str]
    """The user's messages, one for each turn."""
    workspace: str | None = None
    files: dict[str, str] = {}
    approve: list[Pattern] = []
    deny: list[Pattern] = []
    answers: list[str] = []
    fake: list[Fake] = []
    expect: Expect = field(default_factory=Expect)
    replies: dict[str, list[Step]] = {}
    """The recorded replies, by the path of the call whose model gave them."""
    source: str = ""


def _fits(wanted: Any, got: Any) -> bool:
    """Whether a value matches the wanted one.

    Text is compared without case or the space around it, and a number may be given as text.
    """
    if wanted == got:
        return isinstance(wanted, bool) == isinstance(got, bool)
    if isinstance(wanted, dict) and wanted.keys() == {"matches"}:
        return got is not None and bool(re.search(str(wanted["matches"]), as_text(got), re.I))
    if None in (wanted, got) or not (isinstance(wanted, str) or isinstance(got, str)):
        return False
    return as_text(wanted).strip().casefold() == as_text(got).strip().casefold()


def find_cases(project: Project, paths: Iterable[str] = ()) -> list[Case]:
    """Read the cases in these files and folders.

    The default is `evals/`, and beside the project's skills.
    """
    skills = {
        Path(file.path).parent.resolve(): file.name
        for file in project.files.found
        if file.kind == "skill" and file.scope == "project" and not file.command
    }
    homes = [Path(project.base), *skills]
    usual = [home / name for home in homes for name in ("evals", "evals.yaml", "evals.yml")]
    files: list[Path] = []
    for place in [Path(path).resolve() for path in paths] or filter(Path.exists, usual):
        if place in homes:
            files += _yaml_in(place / "evals")
            files += filter(Path.exists, (place / "evals.yaml", place / "evals.yml"))
        else:
            files += _yaml_in(place) if place.is_dir() else [place]
    return [
        case
        for file in dict.fromkeys(files)
        for case in read_cases(file, skills.get(file.parent) or skills.get(file.parent.parent))
    ]


def _yaml_in(folder: Path) -> list[Path]:
    """List a folder's YAML files, but not those in its subfolders, which hold workspaces."""
    return sorted(path for path in folder.glob("*") if path.suffix.lower() in (".yaml", ".yml"))


def read_cases(path: str | os.PathLike[str], skill: str | None = None) -> list[Case]:
    """Read the cases in one file.

    A case beside a `skill` that expects nothing else expects that skill to be used.
    """
    path = os.fspath(path)
    table = read_yaml(path)
    if not isinstance(table, dict) or "cases" not in table:
        table = {"cases": table if isinstance(table, list) else [table] if table else []}
    listed = table.pop("cases")
    defaults = table.pop("defaults", None) or {}
    if table or not listed or not isinstance(listed, list) or not isinstance(defaults, dict):
        raise ConfigError(
            f"{path}: write a list of cases, such as `- prompt: Buy a lamp`, at the top or under "
            "`cases`. Only `defaults` may stand beside that."
        )
    cases = []
    for number, given in enumerate(listed, 1):
        try:
            cases.append(_case(given, defaults, path, skill))
        except (msgspec.ValidationError, ConfigError, TypeError, re.error) as error:
            raise ConfigError(f"{path}: case {number}: {error}".replace("`$.", "`")) from None
    return cases


def _case(given: Any, defaults: Json, path: str, skill: str | None) -> Case:
    own = _in_full(given, Case)
    shared = _in_full(defaults, Case)
    implied = {"uses": [skill]} if skill and "expect" not in own else {}
    if not (expect := implied | shared.get("expect", {}) | own.get("expect", {})):
        raise ConfigError("It expects nothing. Add `expect`, with `uses`, `calls` or `output`.")
    case = msgspec.convert(plain(shared | own | {"expect": expect}), Case)
    if not case.prompt or not all(prompt.strip() for prompt in case.prompt):
        raise ConfigError("Its `prompt` is empty.")
    for name in (*case.files, *case.expect.files):
        if os.path.isabs(name) or ".." in Path(name).parts or not name.isprintable():
            raise ConfigError(f"The file {name!r} must be a path inside the workspace.")
    for pattern in (*case.approve, *case.deny, *case.fake, *case.expect.calls):
        for wanted in pattern.arguments.values():
            _fits(wanted, "")  # A bad regular expression is reported now.
    if case.workspace:
        case.workspace = os.path.join(os.path.dirname(path), case.workspace)
        if not os.path.isdir(case.workspace):
            raise ConfigError(f"Its workspace {case.workspace} is not a folder.")
    case.name = case.name or case.prompt[0]
    case.source = path
    return case


def _in_full(given: Any, kind: type[_Part]) -> Json:
    """Spell out the short forms: one item for a list of one, and a name for a whole pattern."""
    if isinstance(given, str) and issubclass(kind, Pattern):
        return {"tool": given}
    if not isinstance(given, dict):
        raise ConfigError(
            f"{as_text(given)[:60]!r} should be a map, of lines such as `key: value`."
        )
    types = {one.encode_name: one.type for one in msgspec.structs.fields(kind)}
    full = {}
    for written, value in given.items():
        key = written.replace("_", "-")
        if key not in types or key == "source":
            raise ConfigError(f"`{written}` is not known here. {choices(key.lower(), types)}")
        if key == "expect":
            value = _in_full(value, Expect)
        elif key == "fake" and isinstance(value, dict) and "tool" not in value:
            value = [{"tool": tool, "result": result} for tool, result in value.items()]
        elif key == "other-effects":
            value = {"no": False, "yes": True}.get(str(value).lower(), value)
        elif str(types[key]).startswith("list["):
            if value is None:
                raise ConfigError(f"`{written}` is blank. Give it a value, or [] for none.")
            value = value if isinstance(value, list) else [value]
            if part := {"approve": Pattern, "deny": Pattern, "fake": Fake, "calls": Calls}.get(key):
                value = [_in_full(item, part) for item in value]
            else:
                value = list(map(as_written, value))
        elif key == "files" and isinstance(value, dict):
            value = {name: as_written(text) for name, text in value.items()}
        elif key == "name":
            value = as_written(value)
        full[key] = value
    return full
