import json
from pathlib import Path

import pytest
import skills_ref
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from support.folders import cli_json

from retinue.definitions.reader import read_body, read_definition
from retinue.definitions.strict import departures
from retinue.definitions.tool_lists import as_list

QUIRKS = Path(__file__).parents[1] / "quirks"
EXPECTED = json.loads((QUIRKS / "expected.json").read_text())


@pytest.fixture
def read(tmp_path):
    def reader(text, name="a.md"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_definition(str(tmp_path / name))

    return reader


def test_every_quirk_reads_as_expected():
    rows = {row["path"]: row for row in cli_json("list", QUIRKS)}
    assert len(rows) == len(EXPECTED)
    for path, expected in EXPECTED.items():
        for key in ("kind", "name", "description", "tools", "model"):
            assert rows[str(QUIRKS / path)][key] == expected[key], (path, key)
        definition = read_definition(str(QUIRKS / path))
        assert expected.get("fields", {}).items() <= definition.fields.items()
        assert definition.denied_tools == expected.get("tools_denied", [])
        assert bool(definition.error) == ("lost-fences" in path)


CLEAN = "---\nname: a\ndescription: Fixes bug #4, fast.\ntools:\n  - Read\n  - Grep\n---\n\nBody.\n"
AS_TYPED = {
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace("  -", "\t-").replace(": ", ":\t"),
    "non-breaking spaces": CLEAN.replace("  -", "\xa0\xa0-").replace(": ", ":\xa0"),
    "comment above": "<!-- licence\ntext -->\n\n# note\n" + CLEAN,
    "trailing spaces": CLEAN.replace("\n", "  \n"),
    "curly quotes": CLEAN.replace("Fixes bug #4, fast.", "“Fixes bug #4, fast.”"),
    "curly quotes in a list": CLEAN.replace("Read", "‘Read’"),
    "no space after the colon": CLEAN.replace("name: ", "name:").replace("tion: ", "tion:"),
    "bullets": CLEAN.replace("  - ", "* "),
    "indented key": CLEAN.replace("tools:\n  - Read\n  - Grep", " tools: Read, Grep"),
    "spaced key": CLEAN.replace("tools:", "Allowed Tools:"),
}  # fmt: skip


@pytest.mark.parametrize("way", AS_TYPED)
def test_a_file_as_people_type_it_reads_as_a_clean_one(read, way):
    found = read(AS_TYPED[way])
    assert (found.name, found.description, found.tools) == (
        "a",
        "Fixes bug #4, fast.",
        ["Read", "Grep"],
    )
    assert read_body(found) == "Body."


@pytest.mark.parametrize("wrap", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("value", [">\n  a: b\n  c", "|-\n  a\n\n  b", "a\n  b", '"a\n  b\\n"'])
def test_long_descriptions_read_as_yaml_does(read, wrap, end, value):
    header = f"description: {value}\nmodel: x\n"
    found = read(f"{wrap}---\n{header}---\n".replace("\n", end))
    assert found.description == yaml.safe_load(header)["description"].strip()


@pytest.mark.parametrize(
    "slip",
    ["Use when: asked", '"open', "[open", "{a: b", "*star", "@at", "a\nstray line", "`x`: y"],
)
def test_a_slip_in_one_field_does_not_lose_a_restriction(read, slip):
    found = read(f"---\ndescription: {slip}\ndisable-model-invocation: Yes\ntools: Read\n---\n")
    assert (found.flag("disable-model-invocation"), found.tools) == (True, ["Read"])


BOMB = "a: &a [x,x,x,x,x,x,x,x]\n" + "".join(
    f"{b}: &{b} [{','.join(['*' + a] * 8)}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("text", "line", "told"),
    [
        (CLEAN.encode("utf-16"), 1, "UTF-16"),
        (CLEAN.encode("utf-16-le"), 1, "UTF-16"),
        (CLEAN.replace("---\n", ""), 1, "---\n    name: a"),
        (CLEAN.replace("---", "—"), 2, "two lines of ---"),
        ("```markdown\n" + CLEAN + "```", 3, "two lines of ---"),
        (CLEAN.replace("Grep\n---", "Grep"), 1, "never closed"),
        (CLEAN.replace("Grep\n---", "Grep") + "\n---\n", 8, "belongs to no key"),
        (CLEAN.replace("tools:", "allowed-tool:"), 4, "Write `tools`"),
        (CLEAN.replace("name: a", "tools: Bash"), 4, "given twice"),
        ("---\ndisallowedTools: {a: b}\n---\n", 2, "cannot be read"),
        (f"---\n{BOMB}---\n", 6, "expands"),
        ("---\na: &a [*a]\n---\n", 2, "nests"),
        ("---\na: " + "[" * 900 + "]" * 900 + "\n---\n", 2, "nests"),
        ("", 1, "empty"),
        ("+++\ntools = []\n+++", 1, "TOML"),
        ("---\nexcludeTools: [Bash]\n---\n", 2, "Write `disallowedTools`"),
        ("---\npermissions: {bash: deny}\n---\n", 2, "Write `permission`"),
        ("---\ndescription: a\n**tools**: Read\n---\n", 3, "looks like a tool list"),
        ("---\ndescription: a\ntools = Read\n---\n", 3, "looks like a tool list"),
        ("x" * 2**21, 1, "over 1 MB"),
    ],
    ids=range(20),
)
def test_an_unreadable_file_gets_an_error_and_no_tools(read, text, line, told):
    found = read(text)
    assert (found.error.line, found.tools, found.inherits_tools) == (line, [], False)
    assert told in str(found.error)


def test_bad_bytes_are_replaced_and_reported(read):
    found = read(CLEAN.encode().replace(b"Body", b"B\xe9dy"))
    assert [(p.severity, p.line) for p in found.problems] == [("warning", 9)]
    assert read_body(found) == "B\ufffddy."


def test_a_codex_agent(read):
    text = 'name = "r"\ndescription = "R."\nmodel = "m"\ndeveloper_instructions = """\nReview.\n"""'
    found = read(text, "r.toml")
    assert (found.name, found.description, found.model, read_body(found)) == (
        "r",
        "R.",
        "m",
        "Review.",
    )
    assert read('name = "r"\noops', "r.toml").error.line == 2


@pytest.mark.parametrize(
    ("value", "entries"),
    [
        ("Bash(git add *) Read", ["Bash(git add *)", "Read"]),
        ("Agent(a, b), Read", ["Agent(a, b)", "Read"]),
        (["Agent(a", "b)", "Read"], ["Agent(a, b)", "Read"]),
        ("Read; Bash (ls)", ["Read", "Bash(ls)"]),
        ("null", []),
    ],
)
def test_lists_are_split_outside_parentheses(value, entries):
    assert as_list(value) == entries


NOISE = st.text(
    st.sampled_from([*"ab :#-|>*&![]{}\"'\t\n\\,?%@`", "é", "\x85", "\x07"]), max_size=40
)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(NOISE, NOISE)
def test_no_header_crashes_the_reader_or_widens_access(tmp_path_factory, before, after):
    path = tmp_path_factory.getbasetemp() / "noise.md"
    path.write_text(f"---\ndescription: x{before}\ntools: Read\ncolor: {after}\n---\n")
    found = read_definition(str(path))
    assert not found.inherits_tools


def test_the_corpus_reads_as_expected(corpus):
    def flat(text):
        return text and " ".join(text.replace("\\n", " ").split())

    folder, rows = corpus
    for row in rows:
        found = read_definition(str(folder / row["path"]))
        assert (found.name, flat(found.description)) == (row["name"], flat(row["description"]))
        names_hosts = row["tools"] is None and "cursor" in (found.tools or ())
        assert found.tools == row["tools"] or names_hosts, row["path"]
        assert not found.error


def test_strict_agrees_with_skills_ref_wherever_that_follows_the_specification(corpus):
    folder, rows = corpus
    for row in (row for row in rows if row["kind"] == "skill"):
        path = folder / row["path"]
        ours = [problem.cause for problem in departures(read_definition(str(path)))]
        try:
            theirs = skills_ref.validate(path.parent)
        except UnicodeDecodeError:
            theirs = ["not UTF-8"]
        if theirs and not ours:
            assert "JSONesque flow mapping" in theirs[0], (path, theirs)
        if ours and not theirs:
            assert all(cause.startswith(("`metadata`", "`allowed-tools`")) for cause in ours), path
