"""Rules in Claude Code's grammar, and what they are held against."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from glob import escape, iglob
from typing import Literal

from msgspec import Struct

from retinue.errors import ConfigError, ToolError
from retinue.messages import as_text
from retinue.permissions.delegates import delegates_to
from retinue.runtime.extension import Call

_RULE = re.compile(r"([^()]+?)\s*(?:\((.*)\))?", re.DOTALL)
_PARAMETER = re.compile(r"([\w-]+):(.*)", re.DOTALL)
_MAIN_FIELDS = ("command", "file_path", "path", "url")
_ALIASES = {"Agent": "Task", "MultiEdit": "Edit", "NotebookEdit": "Edit", "LS": "Glob"}
_SUBJECTS = {
    "Task": ("Task", "subagent_type"),
    "transfer_to_agent": ("Task", "agent_name"),
    "activate_skill": ("Skill", "skill_name"),
    "read_skill_resource": ("Skill", "skill_name"),
}
_OWN_ACCESS = {"Bash": "command", "read_skill_resource": "tool"}
"""The kind of access that a rule which names the tool judges.

Its files, such as a redirect's, are for path rules.
"""


class Access(Struct, frozen=True):
    """One thing that a call would do. A call may run only if each of its accesses may."""

    kind: Literal["read", "edit", "command", "fetch", "tool"]
    target: str = ""
    """A path with its links resolved, one simple command, or a host."""
    aliases: tuple[str, ...] = ()
    """Other readings of the target, which deny and ask rules also see."""
    root: str = ""
    """The workspace, to which path rules are relative."""
    free: bool = False
    """Whether it needs no approval unless a rule says so."""
    needs: Literal["any", "specific", "exact", "operator"] = "any"
    """What can allow it: any rule, one with a specifier, one without wildcards, or none."""
    why: str = ""
    insist: bool = False
    """Whether it asks in every mode."""

    @property
    def inside(self) -> bool:
        return self.target.startswith(self.root.rstrip("/") + "/")

    @property
    def is_ordinary_edit(self) -> bool:
        """Whether it edits a file in the workspace that is neither secret nor protected."""
        return self.kind == "edit" and self.inside and self.needs == "any"


class Rule(Struct, frozen=True):
    """One permission rule, such as `Bash(git *)`."""

    text: str
    name: str
    specifier: str | None
    restricts: bool
    """Whether it is a deny or ask rule.

    Where a match is in doubt, such a rule matches and an allow does not.
    """
    source: str = ""
    """The folder of the settings that it came from."""
    only_named: bool = False
    """Whether it leaves alone other tools of the same family, as Write is of Edit's."""

    @classmethod
    def parse(cls, text: str, restricts: bool, source: str = "") -> Rule:
        match = _RULE.fullmatch(text.strip())
        if not match or (match[2] is not None and not match[2].strip()):
            raise ConfigError(f"{text!r} is not a rule. Write Tool or Tool(specifier).")
        name = _ALIASES.get(match[1], match[1])
        specifier = match[2] and match[2].strip()
        if "*" in name and not restricts and not re.match(r"mcp__[^*]+__", name):
            raise ConfigError(f"The allow rule {text!r} is too wide. Name a tool or an MCP server.")
        return cls(text, name, None if specifier == "*" else specifier, restricts, source)

    def names(self, tool: str) -> bool:
        if self.name in (tool, _SUBJECTS.get(tool, ("",))[0]):
            return True
        if self.name.startswith("mcp__") and self.name.count("__") == 1 and "*" not in self.name:
            return tool.startswith(f"{self.name}__")
        return (
            fnmatchcase(tool.lower(), self.name.lower())
            if self.restricts
            else _glob(self.name, tool)
        )

    def matches(self, call: Call | None, tool: str, access: Access) -> bool:
        if not self._applies(call, tool, access):
            return False
        specifier = self.specifier
        if not self.restricts:
            vague = specifier is None
            if access.needs == "operator" or (vague and access.needs == "specific"):
                return False
            if access.needs == "exact" and "*" in (specifier or ""):
                return False
        if specifier is None:
            return True
        if call and self.restricts and (by_parameter := _by_parameter(specifier, call)) is not None:
            return by_parameter
        if access.kind == "tool":
            return self._matches_subject(specifier, call, tool)
        if access.kind in ("read", "edit"):
            fits = _path_matcher(specifier, self.restricts, self.source or access.root, access.root)
            paths = (access.target, *access.aliases)
            return any(map(fits, paths)) if self.restricts else all(map(fits, paths))
        targets = (access.target, *access.aliases) if self.restricts else (access.target,)
        if access.kind == "command":
            return any(_command_matches(specifier, target) for target in targets)
        if not specifier.startswith("domain:"):
            return self.restricts
        return any(_host_matches(specifier[7:].strip(), target) for target in targets)

    def paths(self, root: str) -> Iterator[str]:
        """What a path rule names that can be found without a search through folders."""
        anchors = _anchors(self.specifier or "", self.restricts, self.source or root, root)
        base, pattern = anchors[0]
        if "**" not in (pattern := pattern.removesuffix("/**")) and "\0" not in pattern:
            pattern = re.sub(r"\\(.)", lambda escaped: escape(escaped[1]), pattern)
            found = iglob(escape(base.rstrip("/")) + pattern, include_hidden=True)
            yield from map(os.path.realpath, found)

    def _applies(self, call: Call | None, tool: str, access: Access) -> bool:
        if access.kind in ("read", "edit") and not self.only_named:
            family = self.name == access.kind.title()
            unreadable = self.restricts and self.name == "Read" and self.specifier is not None
            written = self.restricts and self.name == "Write" and access.kind == "edit"
            if family or unreadable or (written and (tool == "Bash" or self.specifier is not None)):
                return True
        if tool in _OWN_ACCESS and access.kind != _OWN_ACCESS[tool]:
            return False
        delegated = self.restricts and self.specifier and call and delegates_to(self.name, call)
        return bool(delegated) or self.names(tool)

    def _matches_subject(self, specifier: str, call: Call | None, tool: str) -> bool:
        if call and tool in _SUBJECTS:
            subject = "".join(_readings(call, _SUBJECTS[tool][1])[:1]).lstrip("/")
        elif call and delegates_to(self.name, call):
            subject = tool
        else:
            return self.restricts
        patterns = (name.strip().removesuffix(" *") for name in specifier.split(","))
        return any(_glob(pattern, subject) for pattern in patterns)


def path_specifier(path: str) -> str:
    """An absolute path as a rule spells it, with none of its characters taken for a wildcard."""
    return "/" + re.sub(r"[*?\[\\]", r"\\\g<0>", path)


def _glob(pattern: str, text: str) -> bool:
    """Whether a text matches a pattern in which only `*` is special."""
    return fnmatchcase(text, re.sub(r"[\[?]", r"[\g<0>]", pattern))


def _by_parameter(specifier: str, call: Call) -> bool | None:
    """Whether a call matches a `parameter:pattern` specifier. None if it is not of that form."""
    match = _PARAMETER.fullmatch(specifier)
    try:
        if not match or match[1] in _MAIN_FIELDS:
            return None
        if match[1] not in call.tool.parameters.get("properties", ()):
            # An MCP exchange has its caller's name but no schema. The caller has been judged.
            return False if call.tool.relayed and not delegates_to("Task", call) else None
        call.tool.validate(call.arguments)
    except ToolError:
        return None
    return any(_glob(match[2].strip(), reading) for reading in _readings(call, match[1]))


def _readings(call: Call, name: str) -> list[str]:
    """An argument raw and parsed; or, if it was left out, its default."""
    parsed = None
    with suppress(ToolError):
        parsed = call.tool.shape.dump(call.values).get(name)
    if name in call.arguments:
        raw = call.arguments[name]
    else:  # An MCP server fills in its own defaults, so only its schema has them.
        schema = call.tool.parameters.get("properties", {}).get(name) if parsed is None else None
        raw = parsed = schema.get("default") if isinstance(schema, dict) else parsed
        if raw in (None, ""):
            return []
    return [as_text(raw), as_text(parsed).removesuffix(".0")]


def _command_matches(pattern: str, command: str) -> bool:
    if pattern.endswith((":*", " *")):
        return _glob(pattern[:-2], command) or _glob(f"{pattern[:-2]} *", command)
    return _glob(pattern, command)


def _host_matches(pattern: str, host: str) -> bool:
    pattern = pattern.lower().rstrip(".")
    host = host.lower().rstrip(".")
    if pattern == "*":
        return True
    any_subdomain = pattern.startswith("*.")
    labels = re.escape(pattern[2:] if any_subdomain else pattern).replace(r"\*", "[^.]*")
    return bool(re.fullmatch(rf".+\.{labels}" if any_subdomain else labels, host))


def _anchors(pattern: str, restricts: bool, source: str, root: str) -> list[tuple[str, str]]:
    """Each reading of a pattern, as a folder and a pattern within it. The usual one is first."""
    if pattern.startswith("//"):
        return [("/", pattern[1:])]
    if pattern.startswith("~/"):
        return [(os.path.expanduser("~"), pattern[1:])]
    if pattern.startswith("/"):  # A deny also covers the absolute path, and a worktree's copy.
        return [(source, pattern), *([("/", pattern), (root, pattern)] if restricts else [])]
    if pattern.startswith(("./", "../")):
        return [(root, f"/{pattern}")]
    if restricts:
        return [("/" if "/" not in pattern else root, f"**/{pattern}")]
    return [(root, re.sub("^[!#]", r"\\\g<0>", pattern))]


@lru_cache(maxsize=1024)
def _path_matcher(pattern: str, restricts: bool, source: str, root: str) -> Callable[[str], bool]:
    from pathspec import GitIgnoreSpec

    specs = []
    for base, glob in _anchors(pattern, restricts, source, root):
        fixed = re.match(r"(/[^/*?\[\\]*(?=/))*", glob)  # The folders before any wildcard.
        assert fixed
        base = os.path.normpath(base + fixed[0]).replace("//", "/")
        spec = glob[fixed.end() :]
        spec = "/**" if spec == "/" else spec  # It ends in a slash, and so names that folder.
        lines = [spec]
        if spec.endswith("/**") and spec != "/**":
            lines.append(f"/{spec[:-3].lstrip('/')}")
        try:
            places = {base, os.path.realpath(base)}
            compiled = GitIgnoreSpec.from_lines(lines)
            readable = any(line.include for line in compiled.patterns)
        except ValueError, re.error:
            readable = False
        if not readable:  # Such as `[z-a]` or `[a`. It leaves every match in doubt.
            return lambda _: restricts
        for place in places:
            specs.append((place.rstrip("/") + "/", spec, compiled))

    def fits(path: str) -> bool:
        return any(
            spec.match_file(path[len(base) :]) if path.startswith(base) else
            glob == "/**" and f"{path}/" == base
            for base, glob, spec in specs
        )  # fmt: skip

    return fits
