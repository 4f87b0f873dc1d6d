"""Project folders, and the command line as a real process."""

import json
import shutil
import subprocess
import textwrap
import time
from pathlib import Path

from retinue.testing import call

ROOT = Path(__file__).parents[2]
IBAN = "DE89370400440532013000"
PAYMENT = {"product": "desk lamp", "price": 24.9, "currency": "EUR", "iban": IBAN}
PURCHASE = {
    "purchase assistant": [
        call("marketplace", product="desk lamp"),
        call("payment", **PAYMENT),
        lambda seen: f"Result: {seen.results[-1]}",
    ],
    "Look the product up": [call("find-product", name="desk lamp"), lambda seen: seen.results[-1]],
    "Pay for the product": [call("submit-payment", **PAYMENT), lambda seen: seen.results[-1]],
}


def write(folder, files):
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
    return Path(folder)


def markdown(body="Do the task.", **fields):
    header = "".join(f"{key.replace('_', '-')}: {value}\n" for key, value in fields.items())
    return f"---\n{header}---\n\n{body}\n"


def example(name, folder):
    skipped = shutil.ignore_patterns("ledger.jsonl", "__pycache__")
    return Path(shutil.copytree(ROOT / "examples" / name, folder / name, ignore=skipped))


def ledger(folder):
    path = folder / "ledger.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def cli(*words, status=0, cwd="/", stdin="", timeout=100):
    done = subprocess.run(
        ["retinue", *map(str, words)],
        cwd=cwd,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert status in (None, done.returncode), done.stderr + done.stdout
    return done


def cli_json(*words, **options):
    return json.loads(cli(*words, "--json", **options).stdout)


def start(*words, cwd="/"):
    command = ["retinue", *map(str, words)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=cwd, text=True, **pipes)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found
