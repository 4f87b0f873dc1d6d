"""The part of ripgrep's command line that Glob and Grep use, for a machine without it.

It is a program, so that a pattern which backtracks for ever can be killed.
"""

import os
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase

from pathspec import GitIgnoreSpec

EXTENSIONS = {
    "py": "py,pyi", "python": "py,pyi", "js": "js,jsx,mjs,cjs", "ts": "ts,tsx", "rust": "rs",
    "c": "c,h", "cpp": "cc,cpp,cxx,h,hpp", "ruby": "rb", "markdown": "md", "yaml": "yaml,yml",
}  # fmt: skip
Ignores = list[tuple[str, GitIgnoreSpec]]


def with_ignores_of(folder: str, above: Ignores) -> Ignores:
    found = list(above)
    for name in (".git/info/exclude", ".gitignore", ".ignore"):
        with suppress(OSError, ValueError), open(f"{folder}/{name}", errors="replace") as file:
            found.insert(0, (folder.rstrip("/"), GitIgnoreSpec.from_lines(file)))
    return found


def is_ignored(path: str, ignores: Ignores) -> bool:
    verdicts = (spec.check_file(path[len(base) + 1 :]).include for base, spec in ignores)
    return next((verdict for verdict in verdicts if verdict is not None), False)


def walk(folder: str, above: Ignores) -> Iterator[str]:
    ignores = with_ignores_of(folder, above)
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                if entry.name != ".git" and not is_ignored(f"{entry.path}/", ignores):
                    yield from walk(entry.path, ignores)
            elif entry.is_file(follow_symlinks=False) and not is_ignored(entry.path, ignores):
                yield entry.path


def files(options: Namespace) -> Iterator[str]:
    pattern = (options.type_add or "").partition(":")[2]
    if options.type and not pattern:
        pattern = f"*.{{{EXTENSIONS.get(options.type, options.type)}}}"
    head, _, listed = (pattern or "*").partition("{")
    names = [head + ending for ending in listed.rstrip("}").split(",")]
    for start in options.paths:
        if not os.path.isdir(start):
            yield start
            continue
        ignores: Ignores = []
        for end in (match.start() for match in re.finditer("/", start)):
            ignores = with_ignores_of(start[:end] or "/", ignores)
        for path in walk(start, ignores):
            if any(fnmatchcase(os.path.basename(path), name) for name in names):
                yield path


def search(path: str, pattern: re.Pattern[str], options: Namespace) -> Iterator[str]:
    with open(path, "rb") as file:
        if b"\0" in file.read(8192):
            return
        file.seek(0)
        text = file.read(2**26).decode(errors="replace")
    if not pattern.search(text):
        return
    lines = text.removesuffix("\n").split("\n")
    hits = {number for number, line in enumerate(lines) if pattern.search(line)}
    for match in pattern.finditer(text) if options.multiline else ():
        first = text.count("\n", 0, match.start())
        hits.update(range(first, first + match[0].rstrip("\n").count("\n") + 1))
    if options.files_with_matches or options.count:
        if hits:
            yield f"{path}:{len(hits)}\n" if options.count else f"{path}\0"
        return
    before = int(options.before_context)
    after = int(options.after_context)
    last = None
    shown = {
        n for hit in hits for n in range(max(hit - before, 0), min(hit + after + 1, len(lines)))
    }
    for number in sorted(shown):
        if (before or after) and last not in (None, number - 1):
            yield "--\n"
        last = number
        sign = ":" if number in hits else "-"
        line = lines[number]
        place = f"{path}{sign}{number + 1}{sign}" if options.line_number else f"{path}{sign}"
        only = options.only_matching and number in hits
        for piece in [match[0] for match in pattern.finditer(line)] if only else [line]:
            yield f"{place}{piece[:500]}\n"


def main() -> None:
    parser = ArgumentParser(allow_abbrev=False)
    for flag in [
        "files",
        "files-with-matches",
        "count",
        "ignore-case",
        "multiline",
        "line-number",
        "only-matching",
    ]:
        parser.add_argument(f"--{flag}", action="store_true")
    for name in ("regexp", "type", "type-add", "after-context", "before-context"):
        parser.add_argument(f"--{name}")
    options, rest = parser.parse_known_args()
    options.paths = [word for word in rest if word.startswith("/")]
    if options.files:
        found = [f"{p}\0" for p in sorted(files(options), key=os.path.getmtime, reverse=True)]
        sys.stdout.buffer.writelines(map(os.fsencode, found))
        return
    flags = re.MULTILINE
    if options.ignore_case:
        flags |= re.IGNORECASE
    if options.multiline:
        flags |= re.DOTALL
    try:
        pattern = re.compile(options.regexp, flags)
    except re.error as error:
        parser.exit(2, f"regex parse error: {error}")
    for path in files(options):
        with suppress(PermissionError, FileNotFoundError):
            sys.stdout.buffer.writelines(map(os.fsencode, search(path, pattern, options)))


if __name__ == "__main__":
    main()
