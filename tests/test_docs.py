"""Each page's examples run, in order, in a copy of the purchase example.

A block with a title is written to that file. Python blocks share one program. Of a shell block, the
lines that start with `retinue` run.
"""

import re
import shlex
import subprocess
import sys

import pytest
import services
from support.folders import PURCHASE, ROOT, cli, example, write

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCALING = ROOT / "docs/scaling.md"
BLOCK = re.compile(r'(?ms)^(`{3,})(\w+)(?: title="([^"]+)")?\n(.*?)^\1$')
RUNNER = """
import ast, asyncio, sys
code = compile(open(sys.argv[1]).read(), sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if waiting := eval(code, vars(sys.modules["__main__"])):
    asyncio.run(waiting)
"""
SERVERS = r"retinue (serve|mcp|chat|worker)"
TYPED = '{"price": 24.9, "currency": "EUR"}'


@pytest.fixture
def folder(tmp_path, server):
    server.scripts = {"fits this schema": lambda _: TYPED, **PURCHASE, "": lambda _: "ok"}
    return example("purchase", tmp_path)


@pytest.mark.parametrize("page", sorted({*PAGES} - {SCALING}), ids=lambda page: page.name)
def test_the_examples_run(page, folder):
    run_examples(page.read_text(), folder)


@pytest.mark.cluster
def test_the_examples_of_scaling_run(folder, database, temporal, monkeypatch):
    monkeypatch.setenv("RETINUE_STORE", database)
    text = SCALING.read_text().replace("postgresql://retinue@db.internal/retinue", database)
    with services.worker(folder, "--queue", "shop", "--temporal", temporal.address):
        run_examples(text.replace("temporal.internal:7233", temporal.address), folder)


def run_examples(page, folder):
    program = []
    for _, language, title, text in BLOCK.findall(page):
        if title:
            write(folder, {title: text})
        elif language == "python":
            program.append(text)
        elif language == "sh":
            for line in text.replace("\\\n", "").splitlines():
                if line.startswith("retinue ") and not re.match(SERVERS, line):
                    words, _, target = line.partition(" > ")
                    done = cli(*shlex.split(words, comments=True)[1:], status=None, cwd=folder)
                    assert done.returncode in (0, 3), (line, done.stderr, done.stdout)
                    write(folder, {target: done.stdout} if target else {})
    if program:
        write(folder, {"page.py": "\n".join(program)})
        command = [sys.executable, "-c", RUNNER, "page.py"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", BLOCK.sub("", page.read_text())):
        assert (page.parent / target).exists(), target
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()
