"""The main job on a real model, and the prompting around that model."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.folders import PAYMENT, ROOT

from retinue import Agent
from retinue.hooks.small_models import steered
from retinue.messages import Reply, ToolCall, ToolMessage, UserMessage
from retinue.models import ModelRequest
from retinue.models.local.prompting import opening
from retinue.models.local.request import SteeredRequest
from retinue.models.local.steering import Steering
from retinue.runtime.functions import tool
from retinue.runtime.toolbox import Toolbox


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


def lookup(city: str, day: str | None = None) -> None: ...


def delete(path: str, customer: str = "*") -> None: ...


def deleting(path, **more):
    return {"name": "delete", "arguments": {"path": path, **more}}


def converse(prompt, *written, earlier=(), asks=False, delegated=False, **options):
    """What the harness makes of a model that writes these things in turn."""
    helper = Agent("helper", tools=[tool(lookup, read_only=True)])
    effects = [tool(pay, approval=True), tool(saved), tool(delete)]
    buyer = Agent("buyer", inputs={"item": str, "iban": {"optional": True}}, tools=effects)
    box = Toolbox([*effects, helper, buyer, *helper.tools], "a")
    texts = [
        item if isinstance(item, str) else f"<tool_call>{json.dumps([item])}" for item in written
    ]

    def generate(prompt, shown):
        if "asking for information" in prompt.turns[-1][1]:
            return "It is asking for information" if asks else "It is asking for an action", False
        converse.prompts.append(prompt)
        return texts.pop(0), False

    converse.prompts, messages = [], (UserMessage(prompt), *earlier)
    request = steered(ModelRequest("", messages, box.specs, **options), box, delegated=delegated)
    text, calls, _ = Steering(request, generate, ()).reply()
    return text or [(call.name, json.loads(call.arguments)) for call in calls]


def paying(**changes):
    return {"name": "pay", "arguments": {"item": "mug", "price": 8.5, "iban": "DE123456"} | changes}


def looking(city, **more):
    return {"name": "lookup", "arguments": {"city": city, **more}}


def after(written, result):
    done = ToolCall("1", written["name"], json.dumps(written["arguments"]))
    return Reply(calls=(done,)), ToolMessage(done, result)


NONE = "<tool_call>[]"


def test_values_that_were_given_pass_and_made_up_ones_are_asked_for():
    prompt = "A mug at 8,50 from DE12 3456"
    assert converse(prompt, paying()) == [("pay", paying()["arguments"])]
    assert converse(prompt, paying(iban="GB999999"), looking("mug"))[0][0] == "lookup"
    assert converse(prompt, paying(price=100), NONE, "Which price?") == "Which price?"
    assert "saved" not in converse.prompts[1].grammar
    assert "needs the price" in converse.prompts[2].turns[-1][1]
    assert converse(prompt, paying(price=100), NONE, delegated=True).startswith("Nothing was")


def test_a_bent_name_is_copied():
    assert converse("Go to Porto", looking("PTP"), looking("Porto"))[0][1] == {"city": "Porto"}
    assert '"enum": ["Porto"]' in converse.prompts[1].grammar


@pytest.mark.parametrize(
    ("prompt", "written"),
    [
        ("Delete notes.txt in the old folder", deleting("old/notes.txt")),
        ("In old, under 2024, delete notes.txt.", deleting("./old/2024/notes.txt")),
        ("Delete notes.txt from /srv/old", deleting("/srv/old/notes.txt")),
        ("Delete notes.txt", deleting("notes.txt", customer="")),
        ("Delete notes.txt for Bob", deleting("notes.txt", customer="bob")),
        ("Delete notes.txt for bob in acme", deleting("notes.txt", customer="acme/bob")),
        ("A mug at 8.5 from DE123456", paying(note=None)),
    ],
)
def test_a_call_whose_values_were_said_passes_as_written(prompt, written):
    assert converse(prompt, written) == [(written["name"], written["arguments"])]


@pytest.mark.parametrize(
    "written",
    [
        deleting("old/notes.txt"),
        deleting("path/notes.txt"),
        deleting("/notes.txt"),
        deleting("/folder/notes.txt"),
        deleting("../notes.txt"),
        deleting("~/notes.txt"),
        deleting("notes.txt", customer="bob"),
        deleting("notes.txt", customer="n/a"),
    ],
    ids=lambda written: " ".join(written["arguments"].values()),
)
def test_an_effect_with_a_made_up_folder_or_option_is_vetoed(written):
    assert converse("Delete notes.txt in that folder...", written, NONE, "Which?") == "Which?"
    assert "delete" not in converse.prompts[1].grammar
    assert "Nothing was done" in converse.prompts[2].turns[-1][1]


def test_a_look_up_or_a_sub_agent_writes_its_call_again_without_a_made_up_option():
    invented = looking("Oslo", day="Monday")
    assert converse("oslo or rome", invented, looking("Rome")) == [("lookup", {"city": "Rome"})]
    assert '"day"' in converse.prompts[0].grammar and '"day"' not in converse.prompts[1].grammar
    assert converse("oslo", invented, invented, NONE, "When?") == "When?"
    buying = [{"name": "buyer", "arguments": {"item": "mug", **x}} for x in ({"iban": "GB99"}, {})]
    assert converse("Buy a mug", *buying) == [("buyer", {"item": "mug"})]
    assert '"iban"' not in converse.prompts[1].grammar


def test_an_effect_is_not_forced_to_make_an_option_up():
    converse("A mug at 8.5 from DE123456", paying())
    assert '"required": ["item", "price", "iban"]' in converse.prompts[0].grammar
    assert '"required": ["item", "iban"]' in converse.prompts[0].grammar


@pytest.mark.parametrize("arguments", ["", '{"path": "no'])
def test_a_call_that_ran_out_of_tokens_is_reported_as_cut_off(arguments):
    request = SteeredRequest("", (UserMessage("Go"),), Toolbox([tool(delete)], "a").specs)
    written = iter([(opening("delete") + arguments, True), ("Deleted.", False)])
    text, calls, cut = Steering(request, lambda *_: next(written), ()).reply()
    assert (text, [call.arguments for call in calls], cut) == ("", [arguments], True)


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


def test_weights_are_asked_for_whatever_the_hubs_timeout(tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            listing = [{"type": "file", "path": "a.json", "size": 2, "oid": "0" * 40}]
            info = {"id": "o/m", "sha": "1" * 40, "siblings": [{"rfilename": "a.json"}]}
            self.answer(json.dumps(listing if "/tree/" in self.path else info).encode())

        def do_HEAD(self):
            self.answer(b"")

        def answer(self, body):
            self.send_response(200)
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", "0" * 40)
            body = b"{}" if "/resolve/" in self.path else body
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {
            "HF_ENDPOINT": f"http://localhost:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_ETAG_TIMEOUT": str(10**9),
        }
        code = "from retinue.models.hub import download; download('o/m', ['a.json'])"
        subprocess.run([sys.executable, "-c", code], env=os.environ | settings, check=True)
        hub.shutdown()
    assert [file.read_text() for file in tmp_path.rglob("a.json")] == ["{}"]
