"""Run contenders against the scripted model and print Markdown tables of medians."""

import argparse
import hashlib
import json
import os
import re
import shlex
import sqlite3
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from fnmatch import fnmatch
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from chart import chart
from spec import CHUNK

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("PEERBENCH_CACHE") or Path.home() / ".cache" / "peerbench")
CHECKOUT = ".."
REQUIRES = re.compile(r"^# requires(?: (\+\w+))?:(.*)$", re.MULTILINE)
# The whole environment of a measured process: no keys or proxies, and all reporting off.
ENV = {
    "PATH": os.defpath,
    "PYTHONHASHSEED": "0",
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS": "false",
}
Sample = dict[str, Any]


class Workload(NamedTuple):
    prompt: str
    warmup: str  # Empty: measure from the start of the process.
    columns: tuple[str, ...]
    repeat: int = 1
    parallel: int = 1


PER_TURN = ("CPU ms/turn", "wall ms/turn")
WORKLOADS = {
    "cold": Workload("loop 1", "", ("CPU ms", "wall ms", "RSS MB", "packages", "disk MB")),
    "loop": Workload("loop 20", "loop 5", (*PER_TURN, "KB/request"), repeat=5),
    "long": Workload("loop 200", "loop 5", PER_TURN),
    "fan": Workload("fan 32 3", "fan 32 1", ("CPU ms", "wall ms")),
    "stream": Workload("stream 2000", "stream 50", ("CPU µs/chunk",), repeat=2),
    "paced": Workload("stream 500 gap=1", "stream 50", ("CPU µs/chunk",)),
    "load": Workload("fan 2 2 latency=200", "fan 2 2", ("CPU s", "wall s", "RSS MB"), parallel=500),
    "durable": Workload("loop 200", "loop 1", (*PER_TURN, "stored MB")),
}
GOALS = {
    ("cold", "CPU ms"): "3x",
    ("loop", "CPU ms/turn"): "4x",
    ("long", "CPU ms/turn"): "10x",
    ("fan", "CPU ms"): "5x",
    ("stream", "CPU µs/chunk"): "4x",
    ("paced", "CPU µs/chunk"): "none",
    ("load", "CPU s"): "6x",
    ("load", "RSS MB"): "2x",
    ("durable", "CPU ms/turn"): "12x",
}


def contenders() -> dict[str, list[str]]:
    """Map each contender and variant to the requirements in its file's header."""
    found = {}
    for path in sorted((HERE / "contenders").glob("*.py")):
        lines = dict(REQUIRES.findall(path.read_text(encoding="utf-8")))
        for variant, extra in lines.items():
            found[path.stem + variant] = shlex.split(f"{lines['']} {extra if variant else ''}")
    return found


def venv(name: str, requirements: Sequence[str]) -> Path:
    """Return the Python of the venv for `name`, pinning and building it first if need be."""

    def uv(*args: str | Path, stdin: str = "") -> None:
        subprocess.run(["uv", "-q", *args], input=stdin, text=True, cwd=HERE, check=True)

    lock, root = HERE / "requirements" / f"{name}.txt", CACHE / name
    python, stamp = root / "bin" / "python", root / "stamp"
    if CHECKOUT in requirements:  # Always this checkout, on the newest of its dependencies.
        uv("venv", "--allow-existing", "--python", sys.executable, root)
        flags = ("--compile-bytecode", "--reinstall-package", "retinue", "--python", python)
        uv("pip", "install", *flags, *requirements)
        return python
    if not lock.exists():
        flags = ("--no-header", "--no-annotate", "--python", sys.executable)
        uv("pip", "compile", *flags, "-o", lock, "-", stdin="\n".join(requirements))
    digest = hashlib.sha256(lock.read_bytes() + sys.version.encode()).hexdigest()
    if not stamp.exists() or stamp.read_text() != digest:
        print(f"building {name}", file=sys.stderr)
        uv("venv", "--clear", "--python", sys.executable, root)
        uv("pip", "install", "--compile-bytecode", "--python", python, "-r", lock)
        stamp.write_text(digest)
    return python


def size(directory: Path) -> int:
    return sum(os.path.getsize(f"{d}/{f}") for d, _, files in os.walk(directory) for f in files)


@contextmanager
def model_server() -> Iterator[str]:
    command = [venv("model_server", ["aiohttp", "msgspec"]), HERE / "model_server.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=ENV) as server:
        try:
            assert server.stdout
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def take_stats(url: str) -> dict[str, int]:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}/stats") as response:
        return json.load(response)


def expect(prompt: str) -> tuple[str, int]:
    """The answer and the number of model requests that a directive must produce."""
    match prompt.split():
        case ["loop", turns, *_]:
            return f"done {turns}", int(turns) + 1
        case ["fan", workers, turns, *_]:
            return f"done {workers}", 2 + int(workers) * (int(turns) + 1)
        case ["stream", chunks, *_]:
            return CHUNK * int(chunks), 1
    return "", 0


def sample(name: str, python: Path, work: Workload, url: str, timeout: float) -> Sample:
    """Measure in a fresh process, and check that the contender did exactly the scripted work."""
    module, _, variant = name.partition("+")
    take_stats(url)
    with tempfile.TemporaryDirectory(dir=CACHE) as directory:
        job = [f"{url}/v1", variant, work.prompt.startswith("fan"), directory]
        plan = json.dumps([module, job, work._asdict() | {"spawned": time.monotonic()}])
        command = [python, HERE / "driver.py", plan]
        done = subprocess.run(
            command, env=ENV, cwd=directory, capture_output=True, text=True, timeout=timeout
        )
        if done.returncode:
            raise RuntimeError(done.stderr[-1500:])
        for path in Path(directory).glob("*.sqlite"):
            with closing(sqlite3.connect(path)) as database:
                database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        stored = size(Path(directory))
    got, stats = json.loads(done.stdout.splitlines()[-1]), take_stats(url)
    answer, each = expect(work.prompt)
    turns = each * work.repeat * work.parallel
    requests = turns + expect(work.warmup)[1]
    if got["refused"]:
        raise RuntimeError(f"tried to reach {got['refused']}")
    if got["answers"] != [answer] or stats["requests"] != requests or stats["rejected"]:
        raise RuntimeError(f"expected {requests} requests, got {stats} and {got['answers']!s:.300}")
    cpu, wall, runs = got["cpu"], got["wall"], work.repeat
    figures = {
        "CPU s": cpu / runs,
        "wall s": wall / runs,
        "CPU ms": cpu / runs * 1e3,
        "wall ms": wall / runs * 1e3,
        "CPU ms/turn": cpu / turns * 1e3,
        "wall ms/turn": wall / turns * 1e3,
        "CPU µs/chunk": cpu / runs / (answer.count(CHUNK) or 1) * 1e6,
        "RSS MB": got["rss"] / 1e6,
        "KB/request": stats["request_bytes"] / requests / 1e3,
        "stored MB": stored / 1e6,
    }
    if "disk MB" in work.columns:
        site = next(python.parent.parent.glob("lib/*/site-packages"))
        figures |= {"packages": len(list(site.glob("*.dist-info"))), "disk MB": size(site) / 1e6}
    return {column: figures[column] for column in work.columns}


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def markdown(rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(rows[0]) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], rule, *rows[1:]))


def report(records: list[Sample]) -> str:
    """One table per workload: medians, the range of the first column, and any failures."""
    sections = []
    for workload, work in WORKLOADS.items():
        groups: dict[str, list[Sample]] = defaultdict(list)
        for record in records:
            if record["workload"] == workload:
                groups[record["contender"]].append(record)
        rows, failures = [], []
        for name, group in groups.items():
            if errors := [r["error"] for r in group if "error" in r]:
                reason = errors[0].strip().rpartition("\n")[2]
                failures.append(f"- {name} failed {len(errors)} of {len(group)}: {reason:.150}")
            if good := [r for r in group if "error" not in r]:
                medians = [number(median(r[column] for r in good)) for column in work.columns]
                lead = sorted(r[work.columns[0]] for r in good)
                rows.append(
                    [name, *medians, f"{number(lead[0])}-{number(lead[-1])}", f"{len(good)}"]
                )
        if groups:
            rows.sort(key=lambda row: float(row[1]))
            table = markdown([["contender", *work.columns, "CPU range", "n"], *rows])
            sections += [f"### {workload}: `{work.prompt}`", table, "\n".join(failures)]
    return "\n\n".join(filter(None, sections))


def ratios(records: list[Sample], svg: Path | None) -> str:
    """retinue beside the best peer on each figure. The floors are not peers."""
    rows = [["workload", "figure", "retinue", "best peer", "its figure", "ratio", "goal"]]
    for (workload, column), goal in GOALS.items():
        samples: dict[str, list[float]] = defaultdict(list)
        for record in records:
            if record["workload"] == workload and "error" not in record:
                samples[record["contender"]].append(record[column])
        medians = {name: median(values) for name, values in samples.items()}
        ours = next((value for name, value in medians.items() if name.startswith("retinue")), 0)
        peers = [(v, n) for n, v in medians.items() if not n.startswith(("retinue", "floor_"))]
        if ours and peers:
            best, name = min(peers)
            figures = [number(ours), name, number(best), f"{best / ours:.1f}x", goal]
            rows.append([workload, column, *figures])
    if svg and rows[1:]:
        svg.write_text(chart([(f"{row[0]}: {row[1]}", float(row[5][:-1])) for row in rows[1:]]))
    return f"### Ratios\n\n{markdown(rows)}" if rows[1:] else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-c", "--contenders", nargs="+", default=["*"], metavar="GLOB")
    parser.add_argument("-w", "--workloads", nargs="+", default=[*WORKLOADS], choices=WORKLOADS)
    parser.add_argument("-n", "--rounds", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=180, help="seconds for one sample")
    parser.add_argument("--log", type=Path, help="append samples here and report on all in it")
    parser.add_argument("--chart", type=Path, help="draw the ratios into this SVG file")
    args = parser.parse_args()
    pythons = {
        name: venv(name, requirements)
        for name, requirements in contenders().items()
        if any(fnmatch(name, pattern) for pattern in args.contenders)
    }
    if not pythons:
        parser.error(f"no such contender; choose from {', '.join(contenders())}")
    logged = args.log.read_text().splitlines() if args.log and args.log.exists() else []
    records: list[Sample] = [json.loads(line) for line in logged]
    with model_server() as url, open(args.log or os.devnull, "a") as log:
        for round_ in range(args.rounds):
            for workload in args.workloads:
                names = [n for n in pythons if n.endswith("+durable") == (workload == "durable")]
                for name in reversed(names) if round_ % 2 else names:
                    record: Sample = {"contender": name, "workload": workload}
                    try:
                        record |= sample(
                            name, pythons[name], WORKLOADS[workload], url, args.timeout
                        )
                    except subprocess.TimeoutExpired:
                        record["error"] = f"not finished in {args.timeout:.0f} s"
                    except RuntimeError as error:
                        record["error"] = str(error)
                    records.append(record)
                    print(json.dumps(record), file=log, flush=True)
                    print(name, workload, record.get("error", "ok"), file=sys.stderr)
    print(report(records), ratios(records, args.chart), sep="\n\n")
    return any("error" in record for record in records)


if __name__ == "__main__":
    sys.exit(main())
