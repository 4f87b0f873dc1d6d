"""Loading and searching real skills: `python skills.py CORPUS_FOLDER QUERIES.jsonl`."""

import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from run import contenders, markdown, number, venv

ROUNDS = 7
PROBE = """import json, logging, sys, time
logging.disable()
{setup}
paths, loaded = json.load(sys.stdin), []
start = time.process_time()
for path in paths:
    try:
        loaded.append({load}(path))
    except Exception:
        pass
print([time.process_time() - start, len(loaded)])"""
LOADERS = {
    "retinue": ("from retinue import Skill; import retinue.definitions.header", "Skill.load"),
    "strands": ("from strands.vended_plugins.skills import Skill", "Skill.from_file"),
}


def loading(corpus: Path) -> str:
    folders = json.dumps([str(path.parent) for path in sorted(corpus.rglob("SKILL.md"))])
    pythons = {name: venv(name, contenders()[name]) for name in LOADERS}
    samples: dict[str, list[list[float]]] = {name: [] for name in LOADERS}
    for _ in range(ROUNDS):
        for name, (setup, load) in LOADERS.items():
            command = [pythons[name], "-I", "-c", PROBE.format(setup=setup, load=load)]
            samples[name].append(
                json.loads(subprocess.check_output(command, input=folders.encode()))
            )
    cpu = {name: median(sample[0] for sample in found) for name, found in samples.items()}
    rows = [
        [
            name,
            str(samples[name][0][1]),
            number(cpu[name] * 1e3),
            f"{cpu[name] / cpu['strands']:.2f}",
        ]
        for name in LOADERS
    ]
    return markdown([["loader", "skills", "CPU ms", "share"], *rows])


def searching(corpus: Path, queries: Path) -> str:
    from retinue import Skills

    cases = [json.loads(line) for line in queries.read_text().splitlines()]
    rows = []
    for semantic in (False, True):
        skills = Skills.load(corpus, semantic=semantic)
        skills.search("warm up")
        start = time.perf_counter()
        found = [skills.search(case["query"], every=True) for case in cases]
        each = (time.perf_counter() - start) / len(cases)
        hits = sum(
            any(skill.name in case["relevant"] for skill in best)
            for case, best in zip(cases, found, strict=True)
        )
        name = "semantic" if semantic else "default"
        rows.append([name, f"{hits / len(cases):.2f}", number(each * 1e3)])
    return markdown([["search", "recall in the top 5", "warm ms/query"], *rows])


if __name__ == "__main__":
    corpus, queries = (Path(word).resolve() for word in sys.argv[1:])
    print(loading(corpus), searching(corpus, queries), sep="\n\n")
