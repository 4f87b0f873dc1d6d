"""A header as YAML, with narrow repairs for what people really write. Every scalar stays text."""

import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from retinue.definitions.framing import Unreadable
from retinue.definitions.keys import KNOWN, RESTRICTIONS, TEXTS, TOOL_LISTS, usual_key
from retinue.definitions.record import Problem

MAX_HEADER, MAX_DEPTH, MAX_VALUES = 2**16, 20, 10_000
QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’", "„": "“", "”": "”", "«": "»"}

Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_ENTRY = re.compile(r"(?P<indent>\s*)(?P<key>[A-Za-z_][\w-]*(?: [Tt]ools)?)\s*[:：](?P<value>.*)")
_GARBLED = re.compile(r"(- |\*\*|[\"'])?(tools|(dis)?allowed.?[tT]ools)(\W{0,3}[:=]| [A-Z]\w+,)")
_BLOCK_MARK = re.compile(r"[|>][+-]?\d?(?:\s+|\Z)")


@dataclass(slots=True)
class Header:
    """A parsed header: its fields, the line of each, and the problems found."""

    problems: list[Problem]
    fields: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)

    def add(self, spelt: str, value: Any, line: int) -> None:
        key = usual_key(spelt)
        if key in self.fields and self.fields[key] != value:
            cause = f"`{key}` is given twice, on lines {self.lines[key]} and {line}."
            if key in RESTRICTIONS:
                raise Unreadable(line, cause, "Keep one.")
            self.problems.append(Problem("warning", line, cause, "The last counts; keep one."))
        self.fields[key] = value
        self.lines[key] = line


def parse_header(text: str, first_line: int, problems: list[Problem]) -> Header:
    if len(text) > MAX_HEADER:
        raise Unreadable(first_line, "The header is over 64 KB.", "Move long text to the body.")
    header = Header(problems)
    if "\xa0" in text:  # Web pages and word processors put these where YAML needs spaces.
        text = re.sub(r"(?m)^[ \xa0-]+|:\xa0", lambda m: m[0].replace("\xa0", " "), text)
    try:
        entries = _as_yaml(text, first_line)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = first_line + (mark.line if mark else 0)
        cause = "The header is not valid YAML, and was read leniently."
        problems.append(Problem("note", line, cause, "Other tools may need its values quoted."))
        entries = [entry for lines in _split(text, first_line) for entry in _repair(*lines)]
    for entry in entries:
        header.add(*entry)
    return header


def unquote(text: str) -> str:
    text = text.strip()
    if len(text) > 1 and QUOTES.get(text[0]) == text[-1] and text[-1] not in text[1:-1]:
        return text[1:-1].strip()
    return text


def _as_yaml(text: str, first_line: int) -> list[tuple[str, Any, int]]:
    if len(text) > 1000:
        _limit_depth(text, first_line)
    root = yaml.compose(text, Loader)
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise yaml.YAMLError
    budget = [MAX_VALUES]
    entries = []
    for key_node, node in root.value:
        if not isinstance(key_node.value, str):
            raise yaml.YAMLError
        key = usual_key(key_node.value)
        line = first_line + key_node.start_mark.line
        value = node.value
        if not isinstance(value, str):
            value = _convert(node, text, key in TOOL_LISTS, budget, line, 0)
            if key in TEXTS:  # `[name]` is a hint, not a list.
                value = text[node.start_mark.index : node.end_mark.index].strip()
        elif not node.style:
            end = node.end_mark.index
            if key == "description" and text[end : end + 80].lstrip(" \t")[:1] == "#":
                value += text[end:].partition("\n")[0]  # People mean "issue #4", not a comment.
            value = unquote(value)
        source = text[node.start_mark.index : node.end_mark.index] if key in TEXTS else ""
        if source.startswith(("&", "!")):  # Not an anchor or a tag: just how the text starts.
            value = source.strip()
        entries.append((key_node.value, value, line))
    return entries


def _limit_depth(text: str, line: int) -> None:
    """Raise `Unreadable` for YAML that nests too deep.

    libyaml builds nested values by recursion, with no limit of its own.
    """
    depth = 0
    for event in yaml.parse(text, Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _too_much(line)


def _too_much(line: int) -> Unreadable:
    cause = f"The header nests over {MAX_DEPTH} deep, or expands to over {MAX_VALUES} values."
    return Unreadable(line, cause, "Simplify it, and write YAML aliases out.")


def _convert(node: Any, text: str, tools: bool, budget: list[int], line: int, depth: int) -> Any:
    budget[0] -= 1 + (len(node.value) // 100 if isinstance(node.value, str) else 0)
    if budget[0] < 0 or depth > MAX_DEPTH:
        raise _too_much(line)
    if isinstance(node.value, str):
        return node.value
    if isinstance(node, yaml.SequenceNode):
        return [_convert(item, text, tools, budget, line, depth + 1) for item in node.value]
    if tools and depth:  # `- Bash(note: *)` is a rule, not a map.
        return text[node.start_mark.index : node.end_mark.index].strip()
    return {
        str(_convert(key, text, False, budget, line, depth + 1)): _convert(
            value, text, False, budget, line, depth + 1
        )
        for key, value in node.value
    }


def _split(text: str, first_line: int) -> list[tuple[str, list[str], int]]:
    """Each top-level key, with the rest of its line and the lines that belong to it."""
    entries: list[tuple[str, list[str], int]] = []
    in_prose = in_example = False
    for number, line in enumerate(text.split("\n"), first_line):
        match = _ENTRY.fullmatch(line)
        if match and _starts_entry(match, entries[-1] if entries else None, in_prose, in_example):
            entries.append((match["key"], [match["value"].strip()], number))
            in_prose = in_example = False
        elif _GARBLED.match(line) and not in_example:
            raise Unreadable(number, "This looks like a tool list.", "Write it as `tools: a, b`.")
        elif entries:
            is_text = usual_key(entries[-1][0]) in TEXTS
            unindented = line[:1].strip() not in ("", "#")
            if unindented and not is_text and line[0] not in "-*•–]}[{'\"":
                raise _stray(number)
            if in_prose or unindented or not line.startswith("#"):
                entries[-1][1].append(line)
            in_prose |= unindented and is_text
        elif line.strip() and not line.lstrip().startswith("#"):
            raise _stray(number)
        if "example>" in line:
            in_example = line.rfind("<example>") > line.rfind("</example>")
    return entries


def _stray(line: int) -> Unreadable:
    mend = "Write `key: value`, or close the header with --- above this line."
    return Unreadable(line, "This line of the header belongs to no key.", mend)


def _starts_entry(
    match: re.Match[str], current: tuple[str, list[str], int] | None, prose: bool, example: bool
) -> bool:
    key = usual_key(match["key"])
    if match["indent"] and current:  # A key indented by mistake, under one that holds no keys.
        value = current[1][0]
        holds_more = not value or value[0] in "|>{"
        return not holds_more and (key in RESTRICTIONS or (match["key"] in KNOWN and not example))
    if key in RESTRICTIONS:
        return True
    return not example and (not prose or match["key"] in KNOWN)


def _repair(key: str, lines: list[str], number: int) -> list[tuple[str, Any, int]]:
    """Read one entry as YAML if it can be, and else as the text that its author surely meant."""
    usual = usual_key(key)
    rest = [re.sub(r"^\s+", lambda indent: indent[0].expandtabs(2), line) for line in lines[1:]]
    if usual not in TEXTS:
        rest = [re.sub(r"^(\s*)(?:[*•–] |-(?=\w))", r"\1- ", line) for line in rest]
        rest = [re.sub(r"^\s*- \*\s*$", '- "*"', line) for line in rest]
    try:
        entries = _as_yaml("\n".join([f"{key}: {lines[0]}", *rest, ""]), number)
        if len(entries) == 1:
            return entries
    except yaml.YAMLError:
        pass
    if usual not in TEXTS and not lines[0]:
        items = [line.strip() for line in rest if line.strip()]
        if all(item.startswith("- ") for item in items):
            return [(key, [unquote(item[2:]) for item in items], number)]
    first = lines[0]
    if marker := _BLOCK_MARK.match(first):
        first = first[marker.end() :]
    text = "\n".join(line.strip() for line in (first, *rest)).strip()
    if len(text) > 1 and QUOTES.get(text[0]) == text[-1] and usual in TEXTS:
        text = text[1:-1]
    return [(key, text.replace("\\n", "\n") if usual == "description" else text, number)]
