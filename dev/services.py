"""PostgreSQL and Temporal's development server on loopback, for tests, benchmarks and trials.

As a program it also starts two workers on a project folder, until Ctrl-C: services.py FOLDER.
"""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import psycopg

LOCAL = Path(__file__).resolve().parents[1] / ".venv" / "services"
PACKAGES = {"initdb": "postgresql", "temporal": "temporalio-cli"}
NOBODY = 65534


def find(program: str) -> str | None:
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    places = [os.environ["PATH"], LOCAL / "bin", *debian]
    return shutil.which(program, path=os.pathsep.join(map(str, places)))


def install() -> None:
    if not (missing := [package for program, package in PACKAGES.items() if not find(program)]):
        return
    if not shutil.which("micromamba"):
        sys.exit(
            f"Missing: {', '.join(missing)}. Put PostgreSQL's initdb and Temporal's `temporal` "
            "on PATH, or install micromamba, which then fetches them from conda-forge."
        )
    verb = "install" if LOCAL.exists() else "create"
    flags = ["-q", "-y", "-p", LOCAL, "--override-channels", "-c", "conda-forge"]
    subprocess.run(["micromamba", verb, *flags, *missing], check=True)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Service:
    """A server with a folder and a port of its own, which it keeps across restarts."""

    process: subprocess.Popen[bytes]
    stop_signal = signal.SIGINT

    def __init__(self) -> None:
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="retinue-")), free_port()

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if hasattr(self, "process"):
            self.stop(self.stop_signal)
        shutil.rmtree(self.folder)

    def start(self) -> None:
        raise NotImplementedError

    def stop(self, how: signal.Signals) -> None:
        self.process.send_signal(how)
        self.process.wait()

    def launch(self, command: list[object], is_ready: Callable[[], bool]) -> None:
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, cwd=self.folder, process_group=0
            )
        deadline = time.monotonic() + 60
        while not is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"It did not start: {(self.folder / 'log').read_text()}")
            time.sleep(0.1)


class Postgres(Service):
    def __init__(self) -> None:
        super().__init__()
        self.password = secrets.token_hex(8)
        self.url = f"postgresql://retinue:{self.password}@127.0.0.1:{self.port}"

    def start(self) -> None:
        programs, data = Path(find("initdb")).resolve().parent, self.folder / "data"
        if not data.exists():
            (self.folder / "password").write_text(self.password)
            if "setpriv" in _not_root(programs):
                for path in (self.folder, self.folder / "password"):
                    os.chown(path, NOBODY, NOBODY)
            flags = ["-U", "retinue", "-A", "scram-sha-256", "--pwfile", "password", "-E", "UTF8"]
            command = [*_not_root(programs), programs / "initdb", "-N", "--no-locale", *flags, data]
            subprocess.run(command, check=True, cwd=self.folder, stdout=subprocess.DEVNULL)
        flags = ["-D", data, "-h", "127.0.0.1", "-p", self.port, "-k", "", "-N", 200]
        self.launch([*_not_root(programs), programs / "postgres", *flags], self._answers)

    def new_database(self) -> str:
        with psycopg.connect(f"{self.url}/postgres", autocommit=True) as db:
            db.execute(f"CREATE DATABASE {(name := f'db_{secrets.token_hex(4)}')}")
        return f"{self.url}/{name}"

    def _answers(self) -> bool:
        with suppress(psycopg.OperationalError), psycopg.connect(f"{self.url}/postgres"):
            return True
        return False


@cache
def _not_root(programs: Path) -> list[str]:
    """PostgreSQL refuses root. Where `nobody` cannot reach it, root takes that name instead."""
    if os.geteuid():
        return []
    drop = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    tried = subprocess.run([*drop, programs / "initdb", "--version"], capture_output=True)
    return ["unshare", f"--map-user={NOBODY}"] if tried.returncode else drop


class Temporal(Service):
    stop_signal = signal.SIGKILL

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    def start(self) -> None:
        flags = ["--headless", "--ip", "127.0.0.1", "--port", self.port, "-f", "temporal.sqlite"]
        flags += ["--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=NORMAL"]
        self.launch([find("temporal"), "server", "start-dev", *flags], self._answers)

    def _answers(self) -> bool:
        ask = ["operator", "namespace", "describe", "-n", "default", "--address", self.address]
        return not subprocess.run([find("temporal"), *ask], capture_output=True).returncode


@contextmanager
def worker(folder: object, *flags: object, **options) -> Iterator[subprocess.Popen]:
    command = [sys.executable, "-m", "retinue", "worker", "-C", folder, "--trust", *flags]
    with subprocess.Popen(list(map(str, command)), process_group=0, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGCONT)
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(15)
            process.kill()


def main(folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        settings = {
            "RETINUE_STORE": stack.enter_context(Postgres()).new_database(),
            "TEMPORAL_ADDRESS": stack.enter_context(Temporal()).address,
        }
        env = os.environ | settings
        pool = [stack.enter_context(worker(folder, "--queue", "trial", env=env)) for _ in range(2)]
        exports = " ".join(f"{name}={value}" for name, value in settings.items())
        print(
            f"In another shell:\n  export {exports}\n"
            f'  retinue run -C {folder} --trust --queue trial "Buy a desk lamp"\n'
            "Ctrl-C stops everything, and deletes its data.",
            flush=True,
        )
        sys.exit(max(process.wait() for process in pool))


if __name__ == "__main__":
    install()
    if sys.argv[1:]:
        main(sys.argv[1])
