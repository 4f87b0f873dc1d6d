import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import parsers


@pytest.mark.parametrize("check", parsers.WORDS, ids=lambda check: check.__name__)
@settings(derandomize=True, max_examples=200, deadline=None)
@given(data=st.data())
def test_a_parser_holds_for_any_input(check, data):
    words = st.sampled_from(parsers.WORDS[check].encode().split(b"|"))
    check(b"".join(data.draw(st.lists(words | st.binary(max_size=2), max_size=25))))
