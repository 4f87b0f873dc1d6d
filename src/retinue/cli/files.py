"""The commands that read skill and agent files: list, search and check."""

import os
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec

from retinue.cli.terminal import complain, output_reserved, print_json, print_table, say
from retinue.definitions import Definition, Problem
from retinue.definitions.discovery import Finder, locate
from retinue.definitions.strict import departures
from retinue.errors import ConfigError
from retinue.models.resolve import is_known_model
from retinue.project import Project
from retinue.project.check import cross_check, row_of
from retinue.project.settings import read_settings
from retinue.runtime.names import choices
from retinue.skills import Skill, Skills


def list_(options: Namespace) -> int:
    files = _files(options)
    if options.json:
        print_json([row_of(file) for file in files])
    elif files:
        rows = [(file.kind, file.name, _summary(file)) for file in files]
        print_table([("KIND", "NAME", "DESCRIPTION"), *rows])
    else:
        say("No skills or agents. `retinue init` starts a project.")
    return 0


def search(options: Namespace) -> int:
    if options.n < 1:
        raise ConfigError("-n must be 1 or more.")
    usable = [f for f in _files(options) if f.kind == "skill" and not (f.error or f.shadowed)]
    semantic = options.semantic
    if semantic is None:
        semantic = all(map(find_spec, ("onnxruntime", "tokenizers", "huggingface_hub")))
    skills = Skills(map(Skill.of, usable), semantic=semantic)
    found = [s.definition for s in skills.search(" ".join(options.query), options.n, every=True)]
    if options.json:
        print_json([row_of(file) for file in found])
    elif found:
        print_table([(file.name, file.description or "") for file in found])
    else:
        complain("No skill matches.")
    return 0


def check(options: Namespace) -> int:
    project = _project(options)
    files = _files(options, project)
    for file in files if options.strict else ():
        file.problems += departures(file)
    with output_reserved():
        cross_check(project, files)
    if not options.paths:
        files = [*files, *_settings_problems(project)]
    counts = Counter(problem.severity for file in files for problem in file.problems)
    if options.json:
        print_json([row_of(file) for file in files])
    else:
        lines = [
            f"{_short(file.path)}:{problem.line}: {problem.severity}: {problem}"
            for file in files
            for problem in sorted(file.problems, key=lambda problem: problem.line)
        ]
        totals = ", ".join(f"{kind}s: {counts[kind]}" for kind in ("error", "warning", "note"))
        say("\n".join([*lines, f"Files: {len(files)}, {totals}."]))
    return 1 if counts["error"] else 0


def _settings_problems(project: Project) -> list[Definition]:
    name = project.settings.agent
    known = [*(file.name for file in project.files.found), *project.tool_names()]
    problems = []
    if name is not None and name not in known:
        problems.append(
            Problem("error", 1, f"There is no agent named {name}.", choices(name, known, 8))
        )
    own = read_settings(project.base)
    for spec in (own.model, *own.models.values()):
        if isinstance(spec, str) and spec not in own.models and not is_known_model(spec):
            cause = f"{spec!r} is not a model that we know."
            problems.append(Problem("error", 1, cause, "Write provider:name."))
    if not problems:
        return []
    path = os.path.join(project.base, "retinue.toml")
    return [Definition(kind="agent", path=path, name=name or "", problems=problems)]


def _project(options: Namespace) -> Project:
    return Project(options.folder or ".", trust=options.trust)


def _files(options: Namespace, project: Project | None = None) -> Sequence[Definition]:
    if options.paths:
        finder = Finder()
        for path in options.paths:
            finder.add_path(locate(path, options.folder or ""))
        return finder.found
    project = project or _project(options)
    found = [file for file in project.files.found if file.scope != "built-in"]
    if unseen := [item for item in project.ignored if item.startswith(("the folder", "the link"))]:
        complain(f"Not trusted, so left out: {', '.join(unseen[:5])}. Add --trust to see them.")
    return found


def _summary(file: Definition) -> str:
    if error := file.error:
        return f"[broken: {_short(file.path)}:{error.line}] {error.cause}"
    return f"[shadowed: {_short(file.path)}]" if file.shadowed else file.description or ""


def _short(path: str) -> str:
    return path.removeprefix(os.getcwd().rstrip("/") + "/")
