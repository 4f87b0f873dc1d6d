"""The main job on a real model, and the prompting around that model."""

import json
import os
import subprocess

import pytest
from support.folders import PAYMENT, ROOT

from retinue.messages import Reply, ToolCall, ToolMessage, UserMessage
from retinue.models import ModelRequest
from retinue.models.steering import Steering
from retinue.runtime.functions import tool
from retinue.runtime.tool import Toolbox


@pytest.mark.embedded
@pytest.mark.timeout(1500)
def test_the_demo_buys_once_on_the_embedded_model():
    done = subprocess.run(
        ["sh", ROOT / "examples/purchase/demo.sh"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env={name: value for name, value in os.environ.items() if name != "PROMPT"},
    )
    assert done.returncode == 0, done.stderr
    assert "price: 24.9" in done.stderr and PAYMENT["iban"] in done.stderr
    answer = done.stdout.split("$ retinue approve demo\n")[1].split("\n$ ")[0]
    assert "lamp" in answer and "{" not in answer
    assert "✓ find-product" in done.stdout
    (row,) = map(json.loads, done.stdout.split("The ledger:\n")[1].splitlines())
    assert row == PAYMENT


def pay(item: str, price: float, iban: str, note: str | None = None) -> None: ...


def saved() -> None: ...


def converse(prompt, *written, earlier=()):
    """What the harness makes of a model that writes these things in turn."""
    specs = Toolbox([tool(pay), tool(saved)], "a").specs
    texts = [
        item if isinstance(item, str) else f"<tool_call>{json.dumps([item])}" for item in written
    ]
    request = ModelRequest("", (UserMessage(prompt), *earlier), specs)
    text, calls, _ = Steering(request, lambda *_: (texts.pop(0), False), ()).reply()
    return text or [(call.name, json.loads(call.arguments)) for call in calls]


def paying(**changes):
    return {"name": "pay", "arguments": {"item": "mug", "price": 8.5, "iban": "DE123456"} | changes}


SAVED = {"name": "saved", "arguments": {}}


def test_values_that_were_given_pass_and_made_up_ones_do_not():
    prompt = "A mug at 8,50 from DE12 3456"
    assert converse(prompt, paying(note="n/a")) == [("pay", paying()["arguments"])]
    assert converse(prompt, paying(iban="GB999999"), SAVED) == [("saved", {})]
    assert converse(prompt, paying(price=100), "<tool_call>[]", "Which price?") == "Which price?"


def test_a_step_is_not_redone_but_another_subject_is_allowed():
    done = ToolCall("1", "pay", json.dumps(paying()["arguments"]))
    earlier = (Reply(calls=(done,)), ToolMessage(done, "paid"))
    prompt = "A mug and a cup at 8.5 from DE123456"
    assert converse(prompt, paying(), "<tool_call>[]", "Paid.", earlier=earlier) == "Paid."
    assert converse(prompt, paying(item="cup"), earlier=earlier)[0][1]["item"] == "cup"
