"""Mistakes that show only when a file is held against the rest of the project."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote

from msgspec.structs import asdict

from retinue.definitions import Definition, Problem
from retinue.definitions.dialects import our_names, split_rule
from retinue.definitions.framing import Unreadable, frame, read_text
from retinue.definitions.keys import HONOURED
from retinue.errors import ConfigError
from retinue.messages import Json
from retinue.models.resolve import is_known_model
from retinue.permissions.policy import MODES
from retinue.project.project import Project
from retinue.project.remotes import servers_in
from retinue.runtime.names import choices
from retinue.runtime.shapes.fields import shape_of
from retinue.skills.agents import typed_fields
from retinue.skills.selection import IMPLIED, matching, words_of

_CODE = re.compile(r"(?ms)^ *(```|~~~).*?^ *\1|`[^`\n]*`")
_LINK = re.compile(r"\]\(<?(?![a-zA-Z][\w+.-]*:|[#/~$])([^()\s<>#?{}*]+\.\w{1,8})[)#>]")
_ORDER = re.compile(
    r"(?i)\b(?:run|execute)\b[^`\n.]{0,30}(?:`|\n+ *```(?:bash|sh|shell)\n *)"
    r"((?:\./|(?:git|gh|npm|npx|yarn|pnpm|node|python3?|pip|uv|pytest|make|cargo|go|docker|bash|"
    r"sh|curl|mvn|gradle|dotnet|kubectl|terraform)\b)[^`\n]*)"
)
SIMILAR = 0.85
VALUES: dict[str, tuple[str, Any, str]] = {
    "after-turn": ("(?i)return|report|stay", "error", "return, report or stay"),
    "flow": ("sequence|parallel|loop", "error", "sequence, parallel or loop"),
    "memory": ("user|project|local", "error", "user, project or local"),
    "max-rounds": (r"[1-9]\d*", "error", "a number"),
    "maxTurns": (r"\d+", "warning", "a number"),
    "isolation": ("worktree", "warning", "worktree"),
    "permissionMode": (f"(?i){'|'.join(MODES)}", "warning", " or ".join(MODES)),
}


def cross_check(project: Project, files: Sequence[Definition]) -> None:
    """Check files against the rest of the project, and add what is wrong to their problems."""
    checker = _Checker(project, files)
    usable = [file for file in files if not file.error]
    for file in usable:
        checker.check(file)
    checker.check_cycles(usable)
    _check_twins([file for file in usable if not file.shadowed])


class _Checker:
    """Checks files against the tools, agents, skills and models that a project has."""

    def __init__(self, project: Project, files: Sequence[Definition]) -> None:
        self._project = project
        known = [*files, *project.files.found]
        self._skills = {file.name for file in known if file.kind == "skill"}
        self._agents = {file.name for file in known if file.kind == "agent"}
        self._skills |= {skill.name for skill in project.code.skills}
        self._tools = dict.fromkeys(project.tool_names())
        self._everything = [*self._tools, *self._agents, *self._skills]
        own = any("mcpServers" in file.fields for file in files)
        self._has_servers = bool(own or project.servers or servers_in(project.base))
        self._hints: dict[str, str] = {}

    def check(self, file: Definition) -> None:
        self._check_tools(file)
        self._check_names(file)
        for key, (pattern, severity, allowed) in VALUES.items():
            value = file.fields.get(key) if key in HONOURED[file.kind] else None
            if value and not re.fullmatch(pattern, str(value)):
                file.report(severity, key, f"`{key}` cannot be {value!r}.", f"Write {allowed}.")
        for name in (split_rule(entry)[0] for entry in file.denied_tools):
            if not self._exists(name) and not name.startswith("mcp"):
                cause = f"It denies {name}, which is no tool here."
                file.report("warning", "disallowedTools", cause, self._hint(name, self._everything))
        for key in ("inputs", "output"):
            try:
                if fields := typed_fields(file, key):
                    shape_of(fields, f"`{key}`")
            except ConfigError as error:
                file.report("error", key, str(error))
        if ignored := [key for key in file.fields if key not in HONOURED[file.kind]]:
            listed = ", ".join(f"`{key}`" for key in ignored)
            file.report(
                "note", ignored[0], f"retinue ignores {listed}.", "Nothing needs to change."
            )
        if not file.path.endswith(".toml"):
            with suppress(Unreadable):
                framed = frame(read_text(file.path, []))
                file.problems += _check_links(file, framed.text, framed.body_start)
                file.problems += _check_orders(file, framed.text, framed.body_start)

    def _exists(self, name: str) -> bool:
        named = name in self._agents or name in self._skills
        served = any(ours.startswith("mcp__") for ours in (name, *our_names(name)))
        named |= served and self._has_servers  # Only starting them would tell their tools.
        return named or name in IMPLIED or bool(matching(name, self._tools))

    def _hint(self, name: str, known: Sequence[str] | set[str]) -> str:
        if name not in self._hints:
            self._hints[name] = choices(name, known, most=8)
        return self._hints[name]

    def _check_tools(self, file: Definition) -> None:
        for listed in file.tools or ():
            for entry in words_of(listed, self._exists):
                name, specifier = split_rule(entry)
                if not self._exists(name):
                    cause = f"{name} is no tool, agent or skill here, so it goes without."
                    file.report("warning", "tools", cause, self._hint(name, self._everything))
                elif specifier and our_names(name) in (("Skill",), ("Task",)):
                    kind = "skill" if our_names(name) == ("Skill",) else "agent"
                    for inner in specifier.split(","):
                        self._need(file, "tools", kind, inner.strip().removesuffix(" *"))

    def _check_names(self, file: Definition) -> None:
        models = [file.model] if isinstance(file.model, str) else file.model or []
        if models and not any(m in self._project.aliases or is_known_model(m) for m in models):
            cause = f"The model {models[0]!r} is not one that we know, so its caller's is used."
            file.report("warning", "model", cause, "Write provider:name, or add it under [models].")
        for key, kind in (
            ("skills", "skill"),
            ("transfers", "agent"),
            ("steps", "agent"),
            ("agent", "agent"),
        ):
            value = file.fields.get(key) if key in HONOURED[file.kind] else None
            if key == "steps" and "flow" not in file.fields:  # OpenCode's, which is a number.
                continue
            for name in [value] if isinstance(value, str) else value or ():
                self._need(file, key, kind, str(name))

    def _need(self, file: Definition, key: str, kind: str, name: str) -> None:
        known = self._skills if kind == "skill" else self._agents
        if name not in known and name not in self._tools and "*" not in name:
            file.report("error", key, f"There is no {kind} named {name}.", self._hint(name, known))

    def check_cycles(self, files: Sequence[Definition]) -> None:
        by_name = {f.name: f for kind in ("skill", "agent") for f in files if f.kind == kind}
        graph = {
            name: {t for t in file.tools or () if t in by_name and t not in self._tools}
            for name, file in by_name.items()
        }
        while True:
            try:
                return TopologicalSorter(graph).prepare()
            except CycleError as error:
                cycle = error.args[1][::-1]
                graph[cycle[0]].remove(cycle[1])
                cause = f"Delegation goes round in a cycle: {' → '.join(cycle)}."
                mend = "Only the depth limit would end it; remove one of these from a tool list."
                by_name[cycle[0]].report("warning", "tools", cause, mend)


def _check_links(file: Definition, text: str, start: int) -> Iterator[Problem]:
    if file.kind != "skill" or "](" not in text:
        return
    prose = _CODE.sub(lambda code: "\n" * code[0].count("\n"), text[start:])
    line = text.count("\n", 0, start) + 1
    seen = 0
    for link in _LINK.finditer(prose):
        if not os.path.exists(os.path.join(os.path.dirname(file.path), unquote(link[1]))):
            line = line + prose.count("\n", seen, link.start())
            seen = link.start()
            cause = f"It links to {link[1]}, which is missing."
            yield Problem("warning", line, cause, "Add the file, or mend the link.")


def _check_orders(file: Definition, text: str, start: int) -> Iterator[Problem]:
    """The first command that the prompt orders and the tool list cannot run."""
    if file.inherits_tools and not file.denied_tools:
        return

    def shells(entries: Sequence[str]) -> list[str | None]:
        rules = map(split_rule, entries)
        return [specifier for name, specifier in rules if name == "*" or "Bash" in our_names(name)]

    allowed = (
        []
        if shells(file.denied_tools)
        else shells(["*"] if file.inherits_tools else file.tools or [])
    )
    for order in _ORDER.finditer(text, start):
        program = order[1].split()[0]
        if not any(rule is None or rule.startswith((program, "*")) for rule in allowed):
            cause = f"It orders `{order[1][:60]}`, which its tools cannot run."
            mend = f"Add Bash({program} *) to its tools, or reword it."
            yield Problem("warning", text.count("\n", 0, order.start(1)) + 1, cause, mend)
            return


def _check_twins(files: Sequence[Definition]) -> None:
    """Warn of files whose descriptions are nearly the same.

    Twins must share one of their rarest words, so not every pair is compared.
    """
    words = [set(re.findall(r"\w+", (file.description or "").lower())) for file in files]
    frequency = Counter(word for own in words for word in own)
    holders: dict[tuple[str, str], list[int]] = defaultdict(list)
    for number, (file, own) in enumerate(zip(files, words, strict=True)):
        rarest = sorted(own, key=lambda w: (frequency[w], w))[: int(len(own) * (1 - SIMILAR)) + 1]
        for other in sorted({n for word in rarest for n in holders[file.kind, word][:50]}):
            if len(own & words[other]) >= SIMILAR * len(own | words[other]):
                cause = f"Its description is nearly that of {files[other].name}."
                file.report("warning", "description", cause, "Say what sets it apart.")
                break
        for word in rarest:
            holders[file.kind, word].append(number)


def row_of(file: Definition) -> Json:
    return {
        "kind": file.kind,
        "name": file.name,
        "description": file.description,
        "tools": file.tools,
        "model": file.model,
        "path": file.path,
        "problems": [asdict(problem) for problem in file.problems],
    }
