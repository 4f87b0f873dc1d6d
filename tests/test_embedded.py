"""The main job on a real model, and the prompting around that model."""

import json
import os
import subprocess

import pytest
from support.folders import PAYMENT, ROOT

from retinue import Agent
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


def lookup(city: str) -> None: ...


def converse(prompt, *written, earlier=(), asks=False, **options):
    """What the harness makes of a model that writes these things in turn."""
    helper = Agent("helper", tools=[tool(lookup, read_only=True)])
    box = Toolbox([tool(pay, approval=True), tool(saved), helper, *helper.tools], "a")
    texts = [
        item if isinstance(item, str) else f"<tool_call>{json.dumps([item])}" for item in written
    ]

    def generate(prompt, shown):
        if "asking for information" in prompt.turns[-1][1]:
            return "It is asking for information" if asks else "It is asking for an action", False
        converse.prompts.append(prompt)
        return texts.pop(0), False

    converse.prompts, messages = [], (UserMessage(prompt), *earlier)
    request = ModelRequest("", messages, box.specs, stakes=box.stakes, agents=box.agents, **options)
    text, calls, _ = Steering(request, generate, ()).reply()
    return text or [(call.name, json.loads(call.arguments)) for call in calls]


def paying(**changes):
    return {"name": "pay", "arguments": {"item": "mug", "price": 8.5, "iban": "DE123456"} | changes}


def looking(city):
    return {"name": "lookup", "arguments": {"city": city}}


def after(written, result):
    done = ToolCall("1", written["name"], json.dumps(written["arguments"]))
    return Reply(calls=(done,)), ToolMessage(done, result)


NONE = "<tool_call>[]"


def test_values_that_were_given_pass_and_made_up_ones_are_asked_for():
    prompt = "A mug at 8,50 from DE12 3456"
    assert converse(prompt, paying(note="n/a")) == [("pay", paying()["arguments"])]
    assert converse(prompt, paying(iban="GB999999"), looking("mug"))[0][0] == "lookup"
    assert converse(prompt, paying(price=100), NONE, "Which price?") == "Which price?"
    assert "saved" not in converse.prompts[1].grammar
    assert "needs the price" in converse.prompts[2].turns[-1][1]
    assert converse(prompt, paying(price=100), NONE, delegated=True).startswith("Nothing was")


def test_a_bent_name_is_copied_and_a_made_up_folder_is_dropped():
    assert converse("Go to Porto", looking("PTP"), looking("Porto"))[0][1] == {"city": "Porto"}
    assert '"enum": ["Porto"]' in converse.prompts[1].grammar
    assert converse("See a/b.txt", looking("/tmp/a/b.txt"))[0][1] == {"city": "a/b.txt"}


def test_a_step_is_not_redone_but_another_subject_is_allowed():
    earlier, prompt = after(paying(), "paid; try a lamp"), "A mug and a cup at 8.5 from DE123456"
    for again in (paying(), paying(item="lamp")):
        assert converse(prompt, again, NONE, "Paid.", earlier=earlier) == "Paid."
    assert converse(prompt, paying(item="cup"), earlier=earlier)[0][1]["item"] == "cup"


def test_a_question_gets_no_tool_that_needs_approval():
    converse("How much is a mug?", NONE, "8.50", asks=True)
    assert "lookup" in converse.prompts[0].grammar and "pay" not in converse.prompts[0].grammar


def test_a_sub_agent_is_told_the_request_and_passes_its_result_on():
    earlier, helper = after(looking("Oslo"), "3 degrees"), {"name": "helper", "arguments": {}}
    brief = {"context": "Coat for Oslo?\nlookup found: 3 degrees"}
    assert converse("Coat for Oslo?", helper, earlier=earlier) == [("helper", brief)]
    assert converse("Oslo", NONE, "Cold.", earlier=earlier, delegated=True) == "3 degrees\nCold."
