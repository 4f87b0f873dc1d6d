"""Fuzz one parser with atheris, once it is installed: fuzz.py NAME [-max_total_time=60]."""

import sys
import tempfile
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
with atheris.instrument_imports(include=["retinue"]):
    from support import parsers

target = getattr(parsers, sys.argv[1])
with tempfile.NamedTemporaryFile("w") as words:
    for word in parsers.WORDS[target].split("|"):
        print('"{}"'.format("".join(f"\\x{byte:02x}" for byte in word.encode())), file=words)
    words.flush()
    atheris.Setup([sys.argv[0], f"-dict={words.name}", "-timeout=5", *sys.argv[2:]], target)
    atheris.Fuzz()
