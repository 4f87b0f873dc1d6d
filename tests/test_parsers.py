import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import parsers

from retinue import Agent, Session, Workspace
from retinue.testing import ScriptedModel, call


@pytest.mark.parametrize("check", parsers.WORDS, ids=lambda check: check.__name__)
@settings(derandomize=True, max_examples=200, deadline=None)
@given(data=st.data())
def test_a_parser_holds_for_any_input(check, data):
    words = st.sampled_from(parsers.WORDS[check].encode().split(b"|"))
    check(b"".join(data.draw(st.lists(words | st.binary(max_size=2), max_size=25))))


@pytest.mark.filterwarnings("ignore:Possible nested set")
def test_the_property_of_rules_meets_paths_that_match():
    names = st.sampled_from(["a", "b/", "a/", "!", "#", ".a"])
    wild = st.sampled_from(["*", "**/", "/**", "?", "[a-b]", "[b-a]", "[", "\\", "\0/", "../"])
    matched = []

    @settings(derandomize=True, max_examples=500, deadline=None)
    @given(
        st.sampled_from(["Read(", "Edit(./", "Read(/", "Edit(//w/"]),
        st.lists(names | wild, min_size=1, max_size=4).map("".join),
    )
    def holds(opening, pattern):
        target = pattern.replace("*", "a").replace("?", "a")
        matched.extend(parsers.rules(f"{opening}{pattern})\n{target}".encode()))

    holds()
    assert min(matched.count("read"), matched.count("edit")) > 30
    assert parsers.rules(b"Read(./a/*)\na/b") == {"read"} and not parsers.rules(b"Read(./a/*)\nb")


@pytest.mark.parametrize("folder", ["./a/", "/a/", "//w/a/", "a/", "./"])
def test_a_path_rule_that_ends_in_a_slash_covers_the_folder(folder):
    assert parsers.rules(f"Read({folder})\na/b/c".encode()) == {"read"}
    assert not parsers.rules(f"Read({folder})\n../ab".encode())


@pytest.mark.parametrize("pattern", ["secret\\", "[z-a]ecret", "./\0/secret", "[secret"])
@pytest.mark.parametrize("kind", ["allow", "deny"])
async def test_a_path_rule_that_cannot_be_read_never_widens_access(tmp_path, kind, pattern):
    rules = {"allow": "Write"} | {kind: f"Edit({pattern})"}
    model = ScriptedModel(call("Write", file_path="secret", content="x"), "ok")
    result = await Session(Agent("main", model=model, tools=[Workspace(tmp_path, **rules)])).send(
        "go"
    )
    assert result.status == {"allow": "paused", "deny": "done"}[kind]
    assert not (tmp_path / "secret").exists()
