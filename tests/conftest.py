import json
import os
import sys
import tarfile
from pathlib import Path

import pytest
import services
from support.server import Server

from retinue.models import resolve

HUB_CACHE = os.environ.get("HF_HOME") or str(Path.home() / ".cache/huggingface")
PREFIXES = ("OPENAI_", "OPENROUTER_", "OLLAMA_", "ANTHROPIC_", "GEMINI_", "GOOGLE_", "XDG_")


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """No test sees the developer's keys, files or sessions."""
    home = tmp_path_factory.mktemp("home")
    for name in list(os.environ):
        ours = name.startswith("RETINUE_") and name != "RETINUE_TEST_DATA"
        if ours or name.startswith((*PREFIXES, "BRAVE_", "SEARXNG_", "TEMPORAL_", "PG")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("HF_HOME", HUB_CACHE)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(sys, "path", list(sys.path))
    resolve._said.clear()
    return home


@pytest.fixture
def server(monkeypatch):
    with Server() as running:
        for name, value in running.environment.items():
            monkeypatch.setenv(name, value)
        yield running
    assert not running.violations


@pytest.fixture(scope="session")
def shared():
    """Other people's data, which is kept outside the repository."""
    if folder := os.environ.get("RETINUE_TEST_DATA"):
        return Path(folder)
    if os.environ.get("CI"):
        pytest.fail("CI must set RETINUE_TEST_DATA")
    pytest.skip("RETINUE_TEST_DATA is not set")


@pytest.fixture(scope="session")
def corpus(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    with tarfile.open(shared / "corpus/corpus.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder, [
        json.loads(line) for line in (folder / "expected.jsonl").read_text().splitlines()
    ]


def _service(kind, program):
    if not services.find(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return kind()


@pytest.fixture(scope="session")
def postgres():
    with _service(services.Postgres, "initdb") as running:
        yield running


@pytest.fixture(scope="session")
def temporal():
    with _service(services.Temporal, "temporal") as running:
        yield running


@pytest.fixture
def database(postgres):
    return postgres.new_database()


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.cluster)])
def each_store(request, monkeypatch, private_home):
    """Makes each kind of journal the default store in turn."""
    if request.param == "postgres":
        monkeypatch.setenv("RETINUE_STORE", request.getfixturevalue("database"))
