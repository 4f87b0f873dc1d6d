"""The Agent Skills specification, to the letter."""

import os
import unicodedata
from collections.abc import Iterator

import yaml

from retinue.definitions.framing import Unreadable, frame, read_text
from retinue.definitions.header import Loader
from retinue.definitions.record import Definition, Problem

FIELDS = ("name", "description", "license", "compatibility", "metadata", "allowed-tools")


def departures(definition: Definition) -> list[Problem]:
    """Where a skill that we can read breaks the specification."""
    if definition.kind != "skill" or definition.command or definition.error:
        return []
    try:
        return [
            Problem("error", definition.lines.get(key, 1), cause, mend)
            for key, cause, mend in _departures(definition)
        ]
    except Unreadable as failure:
        return [failure.problem]


def _departures(definition: Definition) -> Iterator[tuple[str, str, str]]:
    folder, file = os.path.split(os.path.abspath(definition.path))
    if file not in ("SKILL.md", "skill.md"):
        yield "", f"The file is named {file}.", "Name it SKILL.md."
    undecodable: list[Problem] = []
    text = read_text(definition.path, undecodable)
    if undecodable:
        yield "", "It is not UTF-8.", "Save it as UTF-8."
    framed = frame(text)
    if not text.startswith("---") or not framed.body_start:
        yield "", "It does not start with a header.", "Start it with ---, name and description."
        return
    try:
        fields = yaml.load(framed.header, Loader) or {}
    except yaml.YAMLError:
        fields = None
    if not isinstance(fields, dict):
        line = next((p.line for p in definition.problems if "YAML" in p.cause), 1)
        raise Unreadable(line, "The header is not valid YAML.", "Put quotes around the value.")
    for key in fields:
        if key not in FIELDS:
            yield key, f"`{key}` is not in the specification.", "Move it under `metadata`."
    for key, longest in (("name", 64), ("description", 1024), ("compatibility", 500)):
        value = fields.get(key, "absent" if key == "compatibility" else None)
        if not isinstance(value, str) or not value.strip():
            yield key, f"`{key}` is missing, empty or not text.", "Give it some text."
        elif len(value) > longest:
            yield key, f"`{key}` has {len(value)} characters.", f"Shorten it to {longest}."
    if isinstance(fields.get("name"), str) and (name := _normal(fields["name"])):
        if name != name.lower() or not all(part.isalnum() for part in name.split("-")):
            mend = "Use lower-case letters and digits, with single hyphens between them."
            yield "name", f"The name {name!r} is not allowed.", mend
        if name != _normal(os.path.basename(folder)):
            yield "name", f"The name {name!r} is not its folder's.", "Rename one of them."
    metadata = fields.get("metadata") or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        yield "metadata", "`metadata` is not a map of text to text.", "Make each value a string."
    if not isinstance(fields.get("allowed-tools", ""), str):
        yield "allowed-tools", "`allowed-tools` is a list.", "Write one string, with spaces."


def _normal(name: str) -> str:
    return unicodedata.normalize("NFKC", name.strip())
