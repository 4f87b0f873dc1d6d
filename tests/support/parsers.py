"""What must hold of each parser for any bytes. Property tests and dev/fuzz.py both use these."""

import os
import tempfile
from contextlib import suppress

from retinue.definitions.dialects import our_names, split_rule
from retinue.definitions.reader import read_definition
from retinue.definitions.tool_lists import as_list
from retinue.errors import ConfigError
from retinue.evals import read_cases
from retinue.models.http.sse import EventSplitter
from retinue.permissions import shell
from retinue.permissions.rules import Access, Rule
from retinue.runtime.extension import Call
from retinue.runtime.toolbox import Unusable

_scratch = tempfile.TemporaryDirectory()


def _saved(name, data):
    with open(path := os.path.join(_scratch.name, name), "wb") as file:
        file.write(data)
    return path


def front_matter(data):
    """Nothing raises, and a file that cannot be read never gains tools by it."""
    for name, opening in (("agent.md", b"---\n"), ("SKILL.md", b""), ("agent.toml", b"")):
        definition = read_definition(_saved(name, opening + data))
        assert not (definition.error and definition.inherits_tools)
        assert all(isinstance(entry, str) for entry in definition.tools or ())


def tool_list(data):
    for entry in as_list(data.decode(errors="replace")):
        assert entry and entry == entry.strip(" \t\n")
        our_names(split_rule(entry)[0])


def rules(data):
    """Whatever an allow rule matches, the same text matches as a deny rule.

    Returns the kinds of access that the allow rule matched.
    """
    text, _, target = data.decode(errors="replace").partition("\n")
    try:
        allow, deny = Rule.parse(text, False), Rule.parse(text, True)
    except ConfigError:
        return set()
    path, allowed = os.path.normpath(f"/w/{target}"), set()
    accesses = [
        *(("Bash", access) for access in shell.parse(target).commands),
        ("Read", Access("read", path, root="/w")),
        ("Edit", Access("edit", path, root="/w")),
        ("WebFetch", Access("fetch", target)),
        ("Task", Access("tool")),
    ]
    for tool, access in accesses:
        call = Call(Unusable(tool, ""), {"subagent_type": target})
        denied = deny.matches(call, tool, access)
        if allow.matches(call, tool, access):
            assert denied
            allowed.add(access.kind)
    return allowed


def event_stream(data):
    """Where the bytes are cut makes no difference."""

    def events(size):
        splitter = EventSplitter()
        cut = [splitter.feed(data[start : start + size]) for start in range(0, len(data), size)]
        return [event for some in (*cut, splitter.finish()) for event in some]

    assert events(1) == events(3) == events(len(data) + 1)


def cases(data):
    with suppress(ConfigError):
        assert read_cases(_saved("cases.yaml", data))


WORDS = {
    front_matter: "---\n|name: |tools: |description: |- |[|]|{|}|&a |*a|'|\"|\t| #|\n|\n  |a, |=",
    tool_list: "Bash|(|)|, | |[|]|'|*|mcp__|/|\n|;",
    rules: "Bash(|Read(|Edit(|WebFetch(domain:|Task(|)\n|*|:*|**/|./|~/|[|]|\\|!|git |a|;|$(|>| ",
    event_stream: "data: |data:|x|\n|\r\n|\r|: |event: a",
    cases: "- |prompt: |expect: |{|}|[|]|uses: |calls: |fake: |with: |tool: |x|1.5|\n  |, |!!int ",
}
"""Pieces from which interesting inputs are made, between bars."""
