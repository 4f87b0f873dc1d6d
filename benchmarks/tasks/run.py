"""The tasks on the embedded model: first in a plain loop, then on retinue's defaults."""

import argparse
import asyncio
import json
import re
import tempfile
from collections import Counter
from pathlib import Path

from retinue import Context, Hook, Outcome, Store
from retinue.errors import LimitReached
from retinue.evals import Case, Trial, read_cases, run_cases
from retinue.evals.judging import Transcript
from retinue.messages import Reply, ToolCall
from retinue.models import ModelRequest
from retinue.models.base import new_call_id
from retinue.models.local import prompting, steering
from retinue.models.local.model import LocalModel
from retinue.project import Project
from retinue.runtime.extension import Call, NextCall, NextRequest

HERE = Path(__file__).resolve().parent
TEAMS = sorted(path.parent for path in HERE.glob("*/retinue.toml"))
REQUESTS = 16
_written: dict[str, tuple[str, bool]] = {}


class Remembering(LocalModel):
    """Decoding is greedy, so a prompt that two variants share is answered once."""

    def converse(self, request: ModelRequest, generate: steering.Generate) -> steering.Draft:
        def remembering(prompt: prompting.Prompt, shown: bool) -> tuple[str, bool]:
            if (key := repr(prompt)) not in _written:
                _written[key] = generate(prompt, shown)
            return _written[key]

        return self.speak(request, remembering)

    speak = LocalModel.converse


class Plain(Remembering):
    """One free pass, in the model's own notation for calls, parsed as a model server would."""

    def speak(self, request: ModelRequest, generate: steering.Generate) -> steering.Draft:
        turns = prompting.transcript(request, "When no call is needed, answer in plain text.")
        text, cut = generate(prompting.Prompt(turns, None), True)
        try:
            listed = json.loads(re.search(r"(?s)<tool_call>(.*?)(</tool_call>|$)", text)[1])
            listed = listed if isinstance(listed, list) else [listed]
            calls = [(call["name"], json.dumps(call.get("arguments", {}))) for call in listed]
        except TypeError, ValueError, LookupError:
            calls = []
        made = tuple(ToolCall(new_call_id(), str(name), given) for name, given in calls)
        return ("", made, False) if made else (text, (), cut)


class Unguarded(Hook):
    async def tool(self, ctx: Context, call: Call, proceed: NextCall) -> Outcome:
        call.tool.polling = True  # The guard against repeats passes such a tool.
        return await proceed(ctx, call)


class Referee(Hook):
    """Ends a task once an unasked or repeated effect has failed it. A plain loop would go on."""

    def __init__(self, case: Case) -> None:
        self._wanted, self._lost = [calls for calls in case.expect.calls if calls.times], False

    async def tool(self, ctx: Context, call: Call, proceed: NextCall) -> Outcome:
        outcome = await proceed(ctx, call)
        if call.tool.kind == "effect":
            fitting = [c for c in self._wanted if c.matches(call.tool.name, call.arguments)]
            self._lost |= not fitting
            self._wanted = [c for c in self._wanted if c not in fitting or not ctx.record.kind]
        return outcome

    async def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Reply:
        if self._lost:
            raise LimitReached("It has already failed.")
        return await proceed(ctx, request)


def project_for(team: Path, model: LocalModel, typed: bool) -> Project:
    project = Project(team, trust=True, limits={"requests": REQUESTS})
    project.aliases = {"embedded": model}
    for file in () if typed else project.files.found:
        file.fields.pop("inputs", None)
    return project


async def repeats(trial: Trial, store: Store) -> int:
    """Effects that ran again, on the same tool, within a task."""
    calls = Transcript(await store.events(trial.session)).calls
    counts = Counter(call.name for call in calls if call.kind == "effect")
    return counts.total() - len(counts)


async def score(name: str, half: str, only: str, store: Store) -> str:
    plain, without = name == "plain", name.removeprefix("no-")
    model = Plain() if plain else Remembering(without={without} & set(steering.AIDS))
    passed = total = repeated = 0
    for team in TEAMS:
        project = project_for(team, model, typed=name not in ("plain", "no-inputs"))
        cases = [c for c in read_cases(team / "evals" / f"{half}.yaml") if re.search(only, c.name)]
        for case in cases:
            hooks = [Unguarded()] * plain + [Referee(case)] * (name != "retinue")
            options = {"models": ["embedded"], "store": store, "keep": True, "hooks": hooks}
            (trial,) = [trial async for trial in run_cases(project, [case], **options)]
            passed, total = passed + trial.passed, total + 1
            repeated += await repeats(trial, store)
            mark = "pass" if trial.passed else "FAIL"
            print(f"{name} {mark} {trial.seconds:3.0f} s {trial.session} {trial.case.name}")
            print(
                *(f"    {failure[:200]}\n" for failure in trial.failures),
                sep="",
                end="",
                flush=True,
            )
    print(f"{name}: {passed}/{total}, with {repeated} repeated effects\n", flush=True)
    return f"{name} {passed}/{total}"


async def main() -> None:
    variants = ["plain", "retinue", "no-inputs", *(f"no-{aid}" for aid in steering.AIDS)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", help=f"of {variants}; default: the first two")
    parser.add_argument("--half", choices=("aside", "tuning"), default="aside")
    parser.add_argument("--only", default="", help="a pattern for the tasks' names")
    parser.add_argument("--store", help="keep the sessions here")
    args = parser.parse_args()
    if unknown := set(args.variants) - set(variants):
        parser.error(f"{unknown} is not among {variants}")
    with tempfile.TemporaryDirectory() as folder:
        store = Store(args.store or f"{folder}/sessions.sqlite")
        names = args.variants or variants[:2]
        print(", ".join([await score(name, args.half, args.only, store) for name in names]))


if __name__ == "__main__":
    asyncio.run(main())
