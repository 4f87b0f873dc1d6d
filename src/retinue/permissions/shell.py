"""What a shell command would run. Only a tree made wholly of plain nodes is taken at its word."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Literal

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from retinue.permissions.rules import Access

MAX_LENGTH = 10_000
_PLAIN_NODES = {
    "program", "list", "pipeline", "command", "command_name", "word", "number", "raw_string",
    "string", "string_content", "concatenation", "variable_assignment", "variable_name",
    "redirected_statement", "file_redirect", "file_descriptor", "comment",
    "&&", "||", ";", "|", "|&", "&", '"', "=", ">", ">>", "<", "&>", "&>>", ">&",
}  # fmt: skip
_ODD_WORD = re.compile(r"[\\$`(){}<>;&|'\"\s!#]|[^\x20-\x7e\xa1-\U0010ffff]")
_SAFE_VARIABLE = re.compile(r"(LANG|LC_\w+|TZ|TERM|CI|NO_COLOR|FORCE_COLOR|NODE_ENV)=[\w.-]*")
_WRAPPER = re.compile(
    r"(timeout \d[\d.]*[smhd]?|time|nice(?: -n -?\d+| -\d+)?|nohup|stdbuf(?: -[ioe]\w+)+|command"
    r"|builtin|noglob|xargs) (?=[^-])"
)
_SHELLS = {"bash", "sh", "dash", "zsh", "ksh", "fish"}
_CHANGES_THE_SHELL = {
    "eval", "exec", "source", ".", "trap", "alias", "hash", "enable", "set", "shopt", "let", "read",
    "mapfile", "readarray", "export", "declare", "typeset", "local", "readonly", "unset", "coproc",
    "getopts", "bind", "fc", "compgen", "complete", "wait", "jobs", "[[",
}  # fmt: skip
_RUNS_ANOTHER = {
    "watch", "setsid", "ionice", "flock", "env", "sudo", "doas", "su", "xargs", "timeout", "time",
    "nice", "nohup", "stdbuf", "command", "builtin", "chroot", "parallel", "strace", "busybox",
}  # fmt: skip
_FIND_ACTIONS = re.compile(r"-(exec|execdir|ok|okdir|delete|fprint0?|fprintf|fls)")
_HAS_SUBCOMMANDS = {"git", "npm", "pnpm", "yarn", "cargo", "go", "make", "pip", "gh", "poetry"}


@dataclass
class Parsed:
    """The simple commands and the redirects in a command line."""

    commands: list[Access] = field(default_factory=list)
    redirects: list[tuple[Literal["read", "edit"], str]] = field(default_factory=list)
    """The redirects, each as `read` or `edit` with its path."""


@cache
def _language() -> Language:
    return Language(tree_sitter_bash.language())


@lru_cache(maxsize=64)
def parse(text: str) -> Parsed:
    parsed = Parsed()
    source = text.encode(errors="replace")
    nodes = (
        [] if len(text) > MAX_LENGTH else list(_walk(Parser(_language()).parse(source).root_node))
    )
    plain = bool(nodes) and _is_plain(nodes, source)
    for node in nodes:
        if node.type == "command":
            plain &= _add_command(node, parsed)
        elif node.type == "file_redirect":
            plain &= _add_redirect(node, parsed)
    moves = any(c.target.partition(" ")[0] in ("cd", "pushd", "popd") for c in parsed.commands)
    if not plain or not parsed.commands or (moves and parsed.redirects):
        why = "It is not plain shell syntax, so no rule can allow it."
        parsed.commands.append(Access("command", text, needs="operator", why=why))
    return parsed


def suggested_rule(access: Access) -> str:
    program, *rest = access.target.split(" ")
    if program in _HAS_SUBCOMMANDS and rest and re.fullmatch(r"[a-z][\w-]*", rest[0]):
        return f"Bash({program} {rest[0]} *)"
    return "" if "*" in access.target else f"Bash({access.target})"


def _walk(root: Node) -> Iterator[Node]:
    stack = [root]
    while stack:
        yield (node := stack.pop())
        stack += reversed(node.children)


def _text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _is_plain(nodes: list[Node], source: bytes) -> bool:
    """Whether a parsed command has only plain syntax.

    The grammar is not bash's own, so each token and each gap between two is checked too.
    """
    end = 0
    previous = ""
    for node in nodes:
        if node.type not in _PLAIN_NODES or node.is_missing:
            return False
        if node.type == "variable_assignment" and node.parent and node.parent.type != "command":
            return False
        if node.type in ("command", "file_redirect") and "\n" in _unquoted(node):
            return False
        if node.child_count:
            continue
        gap = source[end : node.start_byte]
        text = _text(node)
        if gap.strip(b" \t\n") or (node.type == "comment" and end and not gap):
            return False
        if node.type in ("word", "number") and (not text or _ODD_WORD.search(text)):
            return False
        if node.type in ("string_content", '"') and re.search(r"[$`]|\\$", text):
            return False
        if previous == "comment" and b"\n" not in gap:
            return False
        end = node.end_byte
        previous = node.type
    return not source[end:].strip(b" \t\n") and not re.search(rb"[\0\r]", source)


def _unquoted(node: Node) -> str:
    return re.sub(r"'[^']*'|\"(?:[^\"\\]|\\.)*\"", "", _text(node))


def _words(node: Node) -> list[str]:
    parts = [child for child in node.children if child.type != "file_redirect"]
    text = " ".join(map(_text, parts)) if len(parts) < node.child_count else _text(node)
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def _add_command(node: Node, parsed: Parsed) -> bool:
    """Add a simple command to `parsed`. False if it is not plain."""
    words = _words(node)
    assigned = sum(child.type == "variable_assignment" for child in node.children)
    safe = all(map(_SAFE_VARIABLE.fullmatch, words[:assigned]))
    words, whole, fed = words[assigned:], _joined(words), False
    while wrapper := _WRAPPER.match(_joined(words)):
        fed |= words[0] == "xargs"
        words = words[wrapper[0].count(" ") :]
    if not words:
        return False
    program = os.path.basename(words[0])
    arguments = words[1:]
    runs_another = program in _RUNS_ANOTHER or (program == "find" and (
        fed or any(_FIND_ACTIONS.fullmatch(word) for word in arguments)
    ))  # fmt: skip
    hides = program in _SHELLS and (
        not arguments or arguments[0][:1] in "-+" or "/dev/" in arguments[0]
    )
    # A deny rule also sees each tail, since any word may be the program that really runs.
    starts = range(len(words)) if runs_another or program in _CHANGES_THE_SHELL else [0]
    tails = [_joined([os.path.basename(words[n]), *words[n + 1 :]]) for n in starts[:50]]
    if hides or program == "eval":
        tails += [inner.target for word in arguments[:50] for inner in parse(word).commands]
    # xargs adds arguments, so only a rule that ends in a wildcard can allow what it runs.
    added = " ..." if fed else ""
    target = _joined(words) + added if safe else whole
    aliases = (whole, _joined(words), *tails)
    parsed.commands.append(
        Access("command", target, aliases, needs="exact" if runs_another else "any")
    )
    assigns = program in ("printf", "test", "[") and any(w.startswith("-v") for w in arguments)
    odd_name = bool(re.search(r"[*?\[=]|^%", words[0]))
    return not (hides or assigns or odd_name or program in _CHANGES_THE_SHELL)


def _joined(words: list[str]) -> str:
    """Join words into a command.

    A word that holds a space keeps its quotes, so that it cannot pass for two.
    """
    return " ".join(f'"{word}"' if re.search(r"\s|^$", word) else word for word in words)


def _add_redirect(node: Node, parsed: Parsed) -> bool:
    destinations = node.children_by_field_name("destination")
    operator = next((child.type for child in node.children if not child.is_named), "")
    if len(destinations) != 1:
        return False
    spelt = _text(destinations[0])
    if operator == ">&":
        return spelt in ("1", "2")
    path = "".join(_words(destinations[0]))
    if path != "/dev/null":
        parsed.redirects.append(("read" if operator == "<" else "edit", path))
    return not re.search(r"[*?\[~]", spelt) and not path.startswith(("/dev/tcp", "/dev/udp"))
