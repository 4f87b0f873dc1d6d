"""`retinue serve` and `retinue mcp --http` as real processes."""

from contextlib import contextmanager

from support.folders import start

TOKEN = "a-test-token"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@contextmanager
def listening(*words, cwd, port=0):
    """Yields the lines that it printed, of which the last ends in its URL."""
    with start(*words, "--trust", "--port", port, cwd=cwd) as process:
        try:
            lines = []
            for line in process.stderr:
                lines.append(line.strip())
                if line.startswith("Listening"):
                    break
            assert lines and lines[-1].startswith("Listening"), lines
            yield lines
        finally:
            process.kill()
