"""What is accepted can be read back, and what is secret or deleted is not kept."""

import logging
import os
from datetime import timedelta

import pytest
from support.agents import echo, scripted

from retinue import Callbacks, Context, Media, Outcome, Session, Store, ToolError, tool
from retinue.errors import ConfigError
from retinue.messages import Reply, ToolCall
from retinue.testing import call


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    "options",
    [
        {"key": 1.5},
        {"key": object()},
        {"media": [Media("image/png", "photo.png")]},
        {"media": [Media("image/png", "logo")]},
        {"media": "photo.png"},
        {"media": [Media(None, b"")]},
    ],
)
async def test_a_message_that_would_not_read_back_is_refused(options):
    with pytest.raises(ConfigError):
        await Session(scripted("main", "hi")).send("hi", **options)
    assert await Store().sessions() == []


@pytest.mark.parametrize("options", [{"owner": ["a"]}, {"metadata": {"a": nested(900)}}])
def test_a_profile_that_would_not_read_back_is_refused(options):
    with pytest.raises(ConfigError):
        Session(scripted("main"), **options)


@pytest.mark.usefixtures("each_store")
async def test_a_number_is_an_owner():
    await Session(scripted("main", "hi"), id="s", owner=7).send("hi")
    assert [info.owner for info in await Store().sessions(owner=7)] == ["7"]
    assert (await Session(scripted("main"), id="s", owner="7").result()).output == "hi"


@pytest.mark.parametrize(
    "result",
    [
        Outcome("x", "error"),
        Outcome("x", note=7),
        Outcome(object()),
        Outcome("\ud800"),
        Outcome(nested(900)),
        Media("image/png", "logo"),
    ],
    ids=range(6),
)
async def test_a_result_that_would_not_read_back_is_an_error_result(result):
    agent = scripted("main", call("act"), echo, "more", tools=[tool(name="act")(lambda: result)])
    assert "ran to its end" in (await Session(agent, id="s").send("go")).output
    assert (await Session(agent, id="s").send("more")).output == "more"


@pytest.mark.parametrize("reply", [Reply(None), Reply("x", stop="tool_calls")])
async def test_a_reply_that_would_not_read_back_fails_its_turn_alone(reply):
    hook = Callbacks(after_model=lambda *_: reply)
    result = await Session(scripted("main", "hi"), id="s", hooks=[hook]).send("go")
    assert (result.status, "cannot be stored" in result.error) == ("failed", True)
    assert (await Session(scripted("main", "hi"), id="s").send("more")).output == "hi"


async def test_arguments_that_are_nested_too_deep_reach_no_hook_and_no_inbox():
    async def ask(ctx: Context, call):
        if call.arguments:
            await ctx.ask("Sure?")

    deep = ToolCall("", "act", '{"a":' + "[" * 958 + "]" * 958 + "}")
    act = tool(name="act")(lambda a: "ran")
    agent = scripted("main", deep, echo, tools=[act], hooks=[Callbacks(before_tool=ask)])
    assert (await Session(agent).send("go")).output.startswith("Not run")


@pytest.mark.parametrize("kind", [OSError, ToolError])
@pytest.mark.parametrize(
    "text",
    [
        "postgresql://app:hunter2!@db/shop",
        "redis://:hunter2@cache:6379",
        "mysql://app:a@b/hunter2@db/shop",
        "https://example.com/v1?api_key=hunter2&page=1",
        "host=db password=hunter2 user=app",
        "connect(password='hunter2')",
        "Authorization: Basic hunter2hunter2==",
        "401 for sk-hunter2-from-a-variable",
        "wrong password hunter2-of-a-url",
    ],
)
async def test_credentials_in_an_exception_reach_no_model_journal_or_log(
    monkeypatch, caplog, kind, text
):
    def connect():
        raise kind(f"cannot reach {text}")

    monkeypatch.setenv("STRIPE_SECRET_KEY", "sk-hunter2-from-a-variable")
    monkeypatch.setenv("DATABASE_URL", "postgres://app:hunter2-of-a-url@db/shop")
    caplog.set_level(logging.DEBUG, "retinue")
    session = Session(scripted("main", call("connect"), echo, tools=[connect]))
    told = (await session.send("go")).output
    assert "cannot reach" in told and "[hidden]" in told
    assert "hunter2" not in repr(await session.events()) + caplog.text


async def test_an_error_without_credentials_is_told_as_it_is():
    text = f"http://localhost:8000/users/@ann in {os.getcwd()}, or git@example.com:a/b"

    def connect():
        raise ToolError(text)

    agent = scripted("main", call("connect"), echo, tools=[connect])
    assert (await Session(agent).send("go")).output == text


@pytest.mark.parametrize("prune", [False, True])
async def test_deleted_text_is_in_no_file_while_the_process_is_up(tmp_path, prune):
    store = Store(tmp_path / "runs.sqlite")
    await Session(scripted("main", "PRIVATE " * 2000), id="s", store=store).send("PRIVATE")
    await (store.prune(timedelta()) if prune else store.delete("s"))
    assert [path for path in tmp_path.iterdir() if b"PRIVATE" in path.read_bytes()] == []
