"""Running cases: each trial is an ordinary session, in a scratch workspace of its own."""

import asyncio
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from retinue.errors import ConfigError, InvalidAnswer
from retinue.evals.cases import Case
from retinue.evals.judging import JUDGE, Transcript, brief_for_judge, failures
from retinue.evals.names import check_names
from retinue.evals.stage import Recorded, Replay, Stage
from retinue.messages import Usage
from retinue.project import Project
from retinue.runtime.extension import Hook
from retinue.runtime.run import end_leftovers
from retinue.session.result import Result
from retinue.session.session import Session
from retinue.session.store import Location, Store

REPLAY = "replay"
"""The model name that means to use each case's recorded replies."""


@dataclass
class Trial:
    """One run of one case on one model."""

    case: Case
    model: str
    session: str = ""
    """The session's id. It is empty once a trial that passed has been deleted from the store."""
    failures: list[str] = field(default_factory=list)
    used: list[str] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    cost: float | None = 0.0
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return not self.failures


async def run_cases(
    project: Project,
    cases: Sequence[Case],
    *,
    models: Sequence[str | None] = (None,),
    repeat: int = 1,
    jobs: int = 4,
    judge: str | None = None,
    store: Store | Location = None,
    keep: bool = False,
    hooks: Sequence[Hook] = (),
) -> AsyncIterator[Trial]:
    """Yield each trial as it ends. A model of None is the project's own.

    Args:
        jobs: How many trials run at once.
        judge: The model that judges rubrics. The default is the trial's own.
        keep: Also keep the sessions of trials that pass.
    """
    runner = _Runner(project, store if isinstance(store, Store) else Store(store), judge, hooks)
    # Mistakes are found before anything is spent.
    for case, model in {(c.agent, m): (c, m) for m in models for c in cases}.values():
        _ = runner.session(project, case, model, []).model
    if judge:
        _ = Session(JUDGE, model=judge, models=project.aliases, store=":memory:").model
    check_names(project, cases)
    slots = asyncio.Semaphore(jobs)

    async def one(case: Case, model: str | None) -> Trial:
        async with slots:
            trial = await runner.run(case, model)
        if trial.passed and not keep:
            await runner.store.delete(trial.session)
            trial.session = ""
        return trial

    trials = [
        asyncio.create_task(one(case, model))
        for _ in range(repeat)
        for case in cases
        for model in models
    ]
    try:
        for ending in asyncio.as_completed(trials):
            yield await ending
    finally:
        for task in trials:
            task.cancel()
        await asyncio.gather(*trials, return_exceptions=True)


class _EveryModel(dict[str, Any]):
    """Aliases under which any name is the recording, so that no provider needs a key."""

    def get(self, key: str, default: Any = None) -> Any:
        return self[REPLAY]


@dataclass
class _Runner:
    """Runs and judges the trials of one project."""

    project: Project
    store: Store
    judge: str | None
    hooks: Sequence[Hook]

    def session(
        self, project: Project, case: Case, model: str | None, hooks: list[Hook]
    ) -> Session[Any]:
        return project.session(
            agent=case.agent,
            model=model,
            models=_EveryModel({REPLAY: Recorded()}) if model == REPLAY else project.aliases,
            store=self.store,
            hooks=[*self.hooks, *hooks],
            metadata={"eval": case.name},
            cluster=None,
            origin={},  # So that no command can go on with it, without its fakes and its limits.
        )

    async def run(self, case: Case, model: str | None) -> Trial:
        stage = Stage(case)
        replay = Replay(case.replies)
        with tempfile.TemporaryDirectory(prefix="retinue-eval-") as scratch:
            root = Path(scratch).resolve()
            await asyncio.to_thread(_furnish, root, case)
            hooks: list[Hook] = [stage, replay] if model == REPLAY else [stage]
            session = self.session(self.project.working_in(root), case, model, hooks)
            trial = Trial(case, model or session.model.name, session.id)
            started = time.monotonic()
            trial.failures += await _converse(session, case, stage)
            trial.seconds = time.monotonic() - started
            end_leftovers(session.id)
            did = Transcript(await session.events())
            trial.failures += failures(case.expect, did, list(stage.effects.values()), root)
        trial.failures += [f"{path} went past its recording." for path in replay.overrun]
        trial.used = did.used
        trial.cost = did.cost()
        trial.usage = sum((turn.total_usage() for turn in did.tree.turns), Usage())
        if case.expect.rubric and model != REPLAY:
            trial.failures += await self._judge(case.expect.rubric, did, session)
        return trial

    async def _judge(self, rubric: str, did: Transcript, judged: Session[Any]) -> list[str]:
        model = self.judge or judged.model
        aliases = self.project.aliases
        session = Session(JUDGE, model=model, models=aliases, store=":memory:")
        result = await session.send(brief_for_judge(rubric, did))
        await session.store.delete(session.id)
        if result.output is None:
            return [f"The rubric could not be judged. {result.error}"]
        return [] if result.output.passed else [f"The rubric is not met. {result.output.reason}"]


async def _converse(session: Session[Any], case: Case, stage: Stage) -> list[str]:
    """Play the user, and return what went wrong in doing so."""
    answers = iter(case.answers)
    problems = []

    async def settle(result: Result[Any]) -> Result[Any]:
        request = result.pending[0]
        if request.kind == "approval" and stage.consents(request):
            return await session.approve(request.id)
        if request.kind == "question" and (answer := next(answers, None)) is not None:
            try:
                return await session.answer(request.id, answer)
            except InvalidAnswer as error:
                problems.append(f"The answer {answer!r} was refused. {error}")
        return await session.deny(request.id)

    for prompt in case.prompt:
        result = await session.send(prompt)
        while result.pending:
            result = await settle(result)
    return problems


def _furnish(root: Path, case: Case) -> None:
    try:
        if case.workspace:
            shutil.copytree(case.workspace, root, symlinks=True, dirs_exist_ok=True)
        for name, text in case.files.items():
            if not (path := (root / name).resolve()).is_relative_to(root):
                raise OSError(f"{name} leads out of it, through a link")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
    except OSError as error:
        raise ConfigError(f"{case.source}: the workspace cannot be made: {error}.") from None
