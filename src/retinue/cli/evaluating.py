"""`retinue eval`."""

import asyncio
import os
import sys
from argparse import Namespace
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from retinue.cli.drawing import dollars
from retinue.cli.opening import enter_project, limit_flags
from retinue.cli.terminal import complain, one_line, output_reserved, print_json, print_table, say
from retinue.errors import ConfigError
from retinue.evals import Case, Trial, find_cases, reports, run_cases
from retinue.evals.recording import as_yaml, case_from
from retinue.evals.trials import REPLAY
from retinue.project import LaunchOptions, Project
from retinue.session.store import Store


def evaluate(options: Namespace) -> int:
    if options.repeat < 1 or options.jobs < 1 or not 0 <= options.threshold <= 1:
        raise ConfigError("--repeat and --jobs are 1 or more, and --threshold is from 0 to 1.")
    store = Store(options.store)
    if session := options.from_session:
        say(
            as_yaml(case_from(asyncio.run(store.info(session)), asyncio.run(store.events(session))))
        )
        return 0
    paths = [os.path.abspath(path) for path in options.paths]
    junit = options.junit and Path(options.junit).absolute()
    _write(junit, "")  # Before anything is spent.
    launch = LaunchOptions(options.folder or ".", trust=options.trust, limits=limit_flags(options))
    with output_reserved():
        project = enter_project(launch, may_ask=not options.json)
        cases = _chosen(project, paths, options)
        trials = asyncio.run(_run(project, cases, store, options))
    order = {id(case): place for place, case in enumerate(cases)}
    asked = {model: place for place, model in enumerate(options.model)}
    trials.sort(key=lambda trial: (order[id(trial.case)], asked.get(trial.model, 0)))

    def link(trial: Trial) -> str:
        return reports.show_command(trial, options.store and store.location)

    _write(junit, reports.as_junit(trials, link))
    if options.json:
        print_json(reports.as_json(trials))
    else:
        for trial in trials:
            if trial.failures:
                head = f"FAILED {one_line(trial.case.name, 100)} ({trial.model})"
                say("\n  ".join([head, *trial.failures, link(trial)]) + "\n")
        _print_tables(trials)
    rates = [reports.summary(own)["pass_rate"] for own in reports.by_model(trials).values()]
    return 1 if min(rates) < options.threshold else 0


def _chosen(project: Project, paths: list[str], options: Namespace) -> list[Case]:
    cases = [c for c in find_cases(project, paths) if options.only.lower() in c.name.lower()]
    if options.replay:
        if options.model:
            raise ConfigError("--replay uses no model. Leave out --model.")
        if skipped := sum(not case.replies for case in cases):
            complain(f"Cases left out, since they have no recorded replies: {skipped}.")
        cases = [case for case in cases if case.replies]
    if not cases:
        raise ConfigError(
            f"No case was found to run. Write some in {project.base}/evals/NAME.yaml, or in "
            "evals.yaml beside a skill, or record one with --from-session ID."
        )
    if project.files and project.ignored:  # Its scores would be those of another team.
        raise ConfigError(f"{project.base} is not trusted, and needs to be. Add --trust.")
    return cases


async def _run(
    project: Project, cases: list[Case], store: Store, options: Namespace
) -> list[Trial]:
    models = [REPLAY] if options.replay else list(dict.fromkeys(options.model)) or [None]
    flags = {name: getattr(options, name) for name in ("repeat", "jobs", "judge", "keep")}
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    trials = []
    quiet = not sys.stderr.isatty()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=quiet) as bar:
        task = bar.add_task("0 failed", total=len(cases) * len(models) * options.repeat)
        failed = 0
        async for trial in run_cases(project, cases, models=models, store=store, **flags):
            trials.append(trial)
            failed += not trial.passed
            bar.update(task, advance=1, description=f"{failed} failed")
    return trials


def _print_tables(trials: list[Trial]) -> None:
    groups = reports.by_model(trials)
    scores: dict[int, dict[str, list[bool]]] = {}
    for trial in trials:
        scores.setdefault(id(trial.case), {}).setdefault(trial.model, []).append(trial.passed)
    rows = [
        [*(_score(scores[key].get(model, [])) for model in groups), name]
        for key, name in {id(trial.case): trial.case.name for trial in trials}.items()
    ]
    print_table([[*groups, "CASE"], *rows])
    for model, own in groups.items():
        if routes := reports.routing(own):
            names = list(dict.fromkeys([*routes, *(got for row in routes.values() for got in row)]))
            say(f"\nRouting on {model}")
            rows = [[want, *(str(row[n] or "·") for n in names)] for want, row in routes.items()]
            print_table([["EXPECTED \\ USED", *names], *rows])
    say("")
    rows = [["MODEL", "PASSED", "TOKENS", "COST", "TIME"]]
    for model, own in groups.items():
        sums = reports.summary(own)
        rate = "{passed}/{trials} ({pass_rate:.0%})".format(**sums)
        tokens = f"{sums['tokens']:,}"
        seconds = f"{sums['seconds']:.1f} s"
        rows.append([model, rate, tokens, dollars(sums["cost"]), seconds])
    print_table(rows)


def _score(passes: list[bool]) -> str:
    return f"{sum(passes)}/{len(passes)}" if passes else ""


def _write(path: Path | None, text: str) -> None:
    try:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
    except OSError as error:
        raise ConfigError(f"--junit {path} cannot be written: {error.strerror}.") from None
