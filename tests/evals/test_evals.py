import json
import re
from xml.etree import ElementTree

import pexpect
import pytest
from support.folders import PAYMENT, PURCHASE, ROOT, cli, cli_json, example, ledger, markdown, write

from retinue.errors import ConfigError
from retinue.evals import read_cases
from retinue.testing import call

BUYS = """
- name: buys
  prompt: Buy a desk lamp
  fake: {submit-payment: Paid in pretence.}
  expect:
    uses: [marketplace, payment]
    calls:
      - {tool: submit-payment, with: {price: 24.90, product: {matches: lamp$}}, times: 1}
    other-effects: false
    output: pretence
"""


@pytest.fixture
def shop(tmp_path, server):
    server.scripts = dict(PURCHASE)
    folder = example("purchase", tmp_path)
    for file in folder.glob("evals/*"):
        file.unlink()
    return folder


def evaluate(folder, cases, *flags, status=0):
    write(folder, {"evals/cases.yaml": cases})
    return cli_json("eval", "--trust", *flags, cwd=folder, status=status)["trials"]


def test_a_case_passes_with_its_effect_faked_and_leaves_no_session(shop):
    trials = evaluate(shop, BUYS, "--repeat", 3)
    assert [(t["passed"], t["used"]) for t in trials] == [(True, ["marketplace", "payment"])] * 3
    assert trials[0]["tokens"] > 0 and (ledger(shop), cli_json("sessions")) == ([], [])


def test_each_expectation_that_does_not_hold_fails_its_case(shop):
    wrong = {
        "uses: refunds": "refunds was not used",
        "uses: []": "marketplace was used",
        "not-uses: payment": "payment was used",
        "calls: retrieve-iban": "ran 0 times, not at least 1",
        "calls: {tool: submit-payment, times: 2}": "ran 1 times, not 2",
        "calls: {tool: submit-payment, with: {price: 25}}": '"price":24.9',
        "other-effects: no": "not asked for: submit-payment",
        "output: [Result, receipt]": "lacks 'receipt'",
        "not-output: RESULT": "holds 'RESULT'",
        "files: {receipt.txt: x}": "is missing",
        "status: failed": "is done, not failed",
        "max-cost: 0.0000001": "It cost $",
    }
    cases = "".join(f"  - expect:\n      {line}\n" for line in wrong)
    text = f"defaults: {{prompt: Buy a desk lamp, fake: submit-payment}}\ncases:\n{cases}"
    trials = evaluate(shop, text, "--model", "openai-chat:gpt-4o-mini", status=1)
    for trial, told in zip(trials, wrong.values(), strict=True):
        assert not trial["passed"] and told in trial["failures"][0]
    assert cli_json("show", trials[0]["session"])["status"] == "done"
    assert "cannot be rebuilt" in cli("resume", trials[0]["session"], status=2).stderr


def test_an_effect_runs_only_if_the_case_names_it(shop):
    tools = (shop / "tools.py").read_text()
    case = "- prompt: Buy a desk lamp\n  {}\n  expect: {{calls: submit-payment}}"
    for declared in ("approval=True, once=True", "once=True", "idempotent=True"):
        write(shop, {"tools.py": tools.replace("approval=True, once=True", declared)})
        unnamed = ["", "approve: find-product", "approve: {tool: submit-payment, with: {price: 1}}"]
        trials = evaluate(shop, "\n".join(map(case.format, unnamed)), status=1)
        assert not any(trial["passed"] for trial in trials) and ledger(shop) == []
    evaluate(shop, case.format("approve: submit-payment"))
    assert ledger(shop) == [PAYMENT]


def test_turns_questions_and_files_in_scratch_workspaces(tmp_path, server):
    ask = {"question": "Which?", "header": "Colour", "options": [{"label": "a"}, {"label": "b"}]}
    server.scripts = {
        "": [
            call("Read", file_path="given.txt"),
            call("AskUserQuestion", questions=[ask]),
            lambda seen: call("Write", file_path="out.txt", content=" ".join(seen.results)),
            "written",
            "second",
        ]
    }
    cases = """
        defaults:
          prompt: [Write it, Go on]
          approve: Write
        cases:
          - {files: {given.txt: one}, answers: teal,
             expect: {files: {out.txt: teal}, output: second}}
          - {workspace: seed, expect: {files: {out.txt: two, nothing.txt: null}}}
    """
    write(tmp_path, {"evals/seed/given.txt": "two", "AGENTS.md": "House rules."})
    assert len(evaluate(tmp_path, cases, "--repeat", 2)) == 4
    assert not list(tmp_path.rglob("out.txt"))
    assert all("House rules." in seen.system for seen in server.requests)


def test_a_named_write_cannot_leave_its_scratch_workspace(tmp_path, server):
    server.scripts = {"": [call("Write", file_path=str(tmp_path / "real"), content="x"), "done"]}
    evaluate(tmp_path, "- {prompt: go, approve: Write, expect: {calls: Write}}", status=1)
    assert not (tmp_path / "real").exists()


def test_a_useless_description_scores_below_a_good_one(tmp_path, server):
    def by_description(seen):
        """Stands for a model: it picks the skill whose line shares a long word with the request."""
        asked = set(re.findall(r"\w{6,}", json.dumps(seen.body["messages"][1]["content"])))
        fits = any(word in seen.system for word in asked)
        return call("activate_skill", skill_name="helper") if fits and not seen.replies else "ok"

    server.scripts = {"": by_description}
    cases = "- prompt: Fix my invoice\n- prompt: Send a receipt\n- {prompt: Hi, expect: {uses: []}}"
    scores = []
    for description in ("Makes an invoice or a receipt.", "Does things."):
        skill = markdown(name="helper", description=description)
        write(tmp_path, {"skills/helper/SKILL.md": skill, "skills/helper/evals.yaml": cases})
        scores += cli_json("eval", "--threshold", 0, cwd=tmp_path)["models"].values()
    assert [score["passed"] for score in scores] == [3, 1]
    assert scores[1]["routing"] == {"helper": {"(none)": 2}, "(none)": {"(none)": 1}}


def test_models_side_by_side_a_threshold_and_junit(shop, server):
    server.scripts["purchase assistant"] = lambda seen: (
        "No.\x1b" if seen.body["model"] == "lazy" else _step(seen)
    )
    write(shop, {"evals/a.yml": BUYS})
    flags = ("eval", "--trust", "--model", "openai-chat:keen", "--model", "openai-chat:lazy")
    shown = cli(*flags, "--junit", "out/r.xml", cwd=shop, status=1).stdout
    assert re.search(r"1/1 +0/1 +buys", shown) and re.search(r"marketplace +· +1", shown)
    (link,) = re.findall(r"retinue show (\w+)", shown)
    suites = ElementTree.parse(shop / "out/r.xml").getroot()
    assert [suite.get("failures") for suite in suites] == ["0", "1"]
    assert link in suites.find(".//failure").text and "\x1b" not in shown
    cli(*flags, "--threshold", 0, cwd=shop)


def _step(seen):
    step = PURCHASE["purchase assistant"][seen.replies]
    return step(seen) if callable(step) else step


def test_a_rubric_is_judged_by_a_model(shop, server):
    def judge(seen):
        brief = json.dumps(seen.body)
        return json.dumps({"reason": "Too curt.", "passed": "pays" in brief and "24.9" in brief})

    server.scripts["meets a rubric"] = judge
    case = "- {{prompt: Buy a desk lamp, fake: submit-payment, expect: {{rubric: {}}}}}\n"
    trials = evaluate(shop, case.format("It pays") + case.format("It is polite"), status=1)
    assert [trial["failures"] for trial in trials] == [[], ["The rubric is not met. Too curt."]]


def test_a_session_becomes_a_case_that_replays_with_no_model(shop, server, monkeypatch):
    cli("run", "--trust", "--session", "s", "Buy a desk lamp", cwd=shop, status=3)
    assert "Only one that is done" in cli("eval", "--from-session", "s", status=2).stderr
    cli("approve", "s")
    case = cli("eval", "--from-session", "s").stdout
    evaluate(shop, case)
    skill = shop / "skills/payment/SKILL.md"
    skill.write_text(skill.read_text().replace("name: payment", "name: payment\nmodel: gemini:x"))
    for name in server.environment:
        monkeypatch.delenv(name)
    requests = len(server.requests)
    evaluate(shop, case, "--replay")
    assert (len(server.requests), len(ledger(shop))) == (requests, 1)
    skill.write_text(skill.read_text().replace("submit-payment retrieve", "retrieve"))
    (trial,) = evaluate(shop, case, "--replay", status=1)
    assert "submit-payment" in trial["failures"][0]


def test_a_replay_holds_a_rule_to_what_it_denied(shop, server):
    settings = (shop / "retinue.toml").read_text()
    write(shop, {"retinue.toml": f'{settings}[permissions]\ndeny = ["submit-payment"]'})
    cli("run", "--trust", "--session", "s", "Buy a desk lamp", cwd=shop)
    case = cli("eval", "--from-session", "s").stdout
    evaluate(shop, case, "--replay")
    write(shop, {"retinue.toml": settings})
    (trial,) = evaluate(shop, case, "--replay", status=1)
    assert "ran 1 times, not 0" in trial["failures"][0] and ledger(shop) == []


@pytest.mark.parametrize(
    "never",
    [
        "not-uses: paymnt",
        "calls: {tool: submit-paymnt, times: 0}",
        "calls: {tool: submit-payment, with: {prise: 1}, times: 0}",
    ],
)
def test_a_misspelt_name_cannot_pass_for_ever(shop, server, never):
    write(shop, {"evals/a.yaml": f"- prompt: x\n  expect:\n    {never}"})
    assert " is not a" in cli("eval", "--trust", cwd=shop, status=2).stderr
    assert not server.requests


def test_a_terminal_shows_progress(shop):
    write(shop, {"evals/a.yaml": BUYS})
    shown = pexpect.run("retinue eval --trust", cwd=shop, encoding="utf-8")
    assert "0 failed" in shown and "1/1 (100%)" in shown


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("", "list of cases"),
        ("- prompt: x", "expects nothing"),
        ("- promt: x", "`promt` is not known here.*prompt"),
        ("- {prompt: x, expect: {use: a}}", "`use` is not known here.*uses"),
        ("- prompt: x\n  expect:\n    uses:", "`uses` is blank"),
        ("- prompt: a\n  prompt: b", ":2: `prompt` is given twice"),
        ("- prompt: Note: this", ":1: .*straight quotes"),
        ("- &a {prompt: x}\n- *a", "alias"),
        ("- prompt: Refund order #48213", "text with # in quotes"),
        ("[" * 500, "nest"),
        ("- !!python/object:os.system x", ":1: .*quotes"),
        ("!!int ", "quotes"),
        ("- {prompt: x, files: {../a: b}, expect: {uses: a}}", "inside the workspace"),
        ("- {prompt: x, expect: {calls: {tool: a, with: {b: {matches: '('}}}}}", "case 1"),
    ],
)
def test_a_bad_case_file_is_named_with_its_mend(tmp_path, text, told):
    with pytest.raises(ConfigError, match=told):
        read_cases(write(tmp_path, {"c.yaml": text}) / "c.yaml")


def test_scalars_read_as_people_mean_them(tmp_path):
    text = "\ufeff- prompt:\xa0no\r\n  expect: {output: [007, 12:30, 2027-01-04, 1.50, 3]}\r\n"
    (case,) = read_cases(write(tmp_path, {"c.yaml": text.encode()}) / "c.yaml")
    assert (case.prompt, case.expect.output) == (
        ["no"],
        ["007", "12:30", "2027-01-04", "1.50", "3"],
    )


def test_the_benchmarks_tasks_are_forty_in_two_halves():
    for half in ("tuning", "aside"):
        files = ROOT.glob(f"benchmarks/tasks/*/evals/{half}.yaml")
        assert len({case.name for file in files for case in read_cases(file)}) == 20
