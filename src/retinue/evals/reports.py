"""Trials summed up: for people, as JSON, and as JUnit XML."""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from xml.etree import ElementTree

from retinue.evals.trials import Trial
from retinue.messages import Json
from retinue.models.prices import total

NONE = "(none)"
_NOT_XML = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def by_model(trials: Sequence[Trial]) -> dict[str, list[Trial]]:
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.model, []).append(trial)
    return groups


def summary(trials: Sequence[Trial]) -> Json:
    passed = sum(trial.passed for trial in trials)
    return {
        "passed": passed,
        "trials": len(trials),
        "pass_rate": passed / len(trials),
        "tokens": sum(trial.usage.input_tokens + trial.usage.output_tokens for trial in trials),
        "cost": total([trial.cost for trial in trials]),
        "seconds": sum(trial.seconds for trial in trials),
    }


def routing(trials: Sequence[Trial]) -> dict[str, Counter[str]]:
    """Count, for the first skill or agent that a case expects, how often it or another was used."""
    table: dict[str, Counter[str]] = {}
    for trial in trials:
        if (uses := trial.case.expect.uses) is not None:
            wanted = uses[0] if uses else NONE
            got = wanted if wanted in trial.used else next(iter(trial.used), NONE)
            table.setdefault(wanted, Counter())[got] += 1
    return table


def show_command(trial: Trial, store: str | None) -> str:
    return shlex.join(["retinue", "show", trial.session, *(["--store", store] if store else [])])


def as_json(trials: Sequence[Trial]) -> Json:
    return {
        "models": {
            model: summary(own) | {"routing": routing(own)}
            for model, own in by_model(trials).items()
        },
        "trials": [
            {
                "case": trial.case.name,
                "file": trial.case.source,
                "model": trial.model,
                "passed": trial.passed,
                "failures": trial.failures,
                "session": trial.session or None,
                "used": trial.used,
            }
            | {key: summary([trial])[key] for key in ("tokens", "cost", "seconds")}
            for trial in trials
        ],
    }


def as_junit(trials: Sequence[Trial], link: Callable[[Trial], str]) -> str:
    root = ElementTree.Element("testsuites")
    add = ElementTree.SubElement
    for model, own in by_model(trials).items():
        sums = summary(own)
        runs = Counter[tuple[str, str]]()
        counts = {"tests": len(own), "failures": len(own) - sums["passed"], "time": sums["seconds"]}
        suite = add(root, "testsuite", {key: f"{n:g}" for key, n in counts.items()}, name=model)
        for trial in own:
            runs[key := (trial.case.source, trial.case.name)] += 1
            name = f"{trial.case.name} [{runs[key]}]" if runs[key] > 1 else trial.case.name
            where = {"classname": model, "file": trial.case.source, "time": f"{trial.seconds:.3f}"}
            case = add(suite, "testcase", where, name=name)
            if trial.failures:
                failure = add(case, "failure", message=trial.failures[0])
                failure.text = "\n".join([*trial.failures, link(trial)])
    return _NOT_XML.sub("\ufffd", ElementTree.tostring(root, "unicode"))
