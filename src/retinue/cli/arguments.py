"""The commands and their flags."""

import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Sequence
from typing import Any

from retinue import __version__

MODES = ("default", "acceptEdits", "plan", "dontAsk", "bypassPermissions")
STATUSES = ("done", "paused", "limited", "failed", "cancelled", "running", "interrupted", "queued")
_EVAL: dict[str, dict[str, Any]] = {
    "paths": {"nargs": "*", "metavar": "PATH", "help": "default: evals/, and beside each skill"},
    "--model": {"action": "append", "default": [], "help": "give several to compare them"},
    "--only": {"default": "", "metavar": "TEXT", "help": "the cases whose names hold this"},
    "--repeat": {"type": int, "default": 1, "metavar": "N", "help": "trials of each case"},
    "--jobs": {"type": int, "default": 4, "metavar": "N", "help": "trials at once (default: 4)"},
    "--threshold": {"type": float, "default": 1, "help": "the least pass rate (default: 1)"},
    "--judge": {"metavar": "MODEL", "help": "for rubrics (default: the trial's model)"},
    "--junit": {"metavar": "FILE", "help": "also write JUnit XML"},
    "--keep": {"action": "store_true", "help": "keep the sessions that pass too"},
    "--replay": {"action": "store_true", "help": "use the recorded replies, and no model"},
    "--from-session": {"metavar": "ID", "help": "print a stored session as a case"},
}


def parse(argv: Sequence[str] | None) -> Namespace:
    top = ArgumentParser(
        prog="retinue",
        description="Run teams of LLM agents that are written as Markdown files.",
        epilog="Exit status: 0 done, 1 failed or cancelled, 2 bad usage or configuration, "
        "3 paused, 4 stopped at a limit.",
    )
    top.add_argument("--version", action="version", version=f"retinue {__version__}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, handler: str, summary: str, *groups: str) -> ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=summary)
        parser.set_defaults(handler=handler)
        for group in groups:
            _GROUPS[group](parser)
        return parser

    run = command("run", "turns:run", "Run one user turn", "folder", "launch", "store", "json")
    run.add_argument(
        "prompt", nargs="*", metavar="PROMPT", help="piped text follows it; - waits for that"
    )
    run.add_argument("--session", metavar="ID", help="start or continue this session")
    chat = command("chat", "chat:chat", "Talk at the terminal", "folder", "launch", "store")
    which = chat.add_mutually_exclusive_group()
    which.add_argument("--session", metavar="ID", help="start or continue this session")
    which.add_argument(
        "--continue", dest="last", action="store_true", help="reopen this folder's latest session"
    )

    settling = ("id", "request", "store", "json")
    approve = command("approve", "turns:approve", "Approve a request, and go on", *settling)
    approve.add_argument("--args", metavar="JSON", help="arguments to change, as a JSON object")
    approve.add_argument(
        "--always", action="store_true", help="and allow such calls for the session"
    )
    approve.add_argument("--allow", metavar="RULE", help="and allow this rule for the session")
    deny = command("deny", "turns:deny", "Deny a request, and go on", *settling)
    deny.add_argument("--reason", default="", help="what the model is told")
    answer = command("answer", "turns:answer", "Answer a request, and go on", *settling)
    answer.add_argument("text", metavar="TEXT", help="the answer, or an interrupted call's result")
    command(
        "resume", "turns:resume", "Go on after a crash, a provider's failure or a limit",
        "id", "limits", "store", "json",
    )  # fmt: skip
    command("cancel", "turns:cancel", "Stop a session's turn", "id", "store", "json")
    show = command("show", "sessions:show", "Show what a session did", "id", "store", "json")
    show.add_argument("--turns", type=int, default=20, metavar="N", help="how many (default: 20)")
    show.add_argument("--before", type=int, metavar="N", help="show those before this turn")

    sessions = command(
        "sessions", "sessions:manage", "List, copy or delete sessions", "store", "json"
    )
    sessions.add_argument(
        "action", nargs="?", choices=("list", "copy", "delete", "prune"), default="list"
    )
    sessions.add_argument("ids", nargs="*", metavar="ID", help="the sessions to copy or delete")
    sessions.add_argument("--to", metavar="STORE", help="where to copy them; all, without ids")
    sessions.add_argument("--status", choices=STATUSES)
    sessions.add_argument("--owner")
    sessions.add_argument("-n", type=int, default=50, help="how many to list (default: 50)")
    sessions.add_argument(
        "--days", type=float, default=30, help="prune finished sessions this old (default: 30)"
    )

    listing = command("list", "files:list_", "List the skills and agents", "folder", "json")
    listing.add_argument("paths", nargs="*", metavar="PATH", help="files or folders to look in")
    search = command("search", "files:search", "Find the best skills for a task", "folder", "json")
    search.add_argument("query", nargs="+", metavar="QUERY")
    search.add_argument("--in", dest="paths", action="append", metavar="DIR", help="look here")
    search.add_argument("-n", type=int, default=5, metavar="K", help="how many (default: 5)")
    search.add_argument(
        "--semantic", action=BooleanOptionalAction,
        help="search by meaning too (default: if the semantic extra is installed)",
    )  # fmt: skip
    check = command("check", "files:check", "Find mistakes in the files", "folder", "json")
    check.add_argument("paths", nargs="*", metavar="PATH", help="files or folders to check")
    check.add_argument("--strict", action="store_true", help="apply the Agent Skills specification")
    graph = command(
        "graph", "sessions:graph", "Draw the team, or what a session ran", "folder", "store"
    )
    graph.add_argument("session", nargs="?", metavar="ID")
    graph.add_argument("--agent", help="the main agent")
    graph.add_argument("--format", choices=("tree", "mermaid"), default="tree")
    graph.add_argument("--mermaid", dest="format", action="store_const", const="mermaid")
    evals = command(
        "eval", "evaluating:evaluate", "Run the test cases", "folder", "limits", "store", "json"
    )
    for flag, options in _EVAL.items():
        evals.add_argument(flag, **options)
    serving = ("folder", "launch", "store", "listen")
    mcp = command("mcp", "serving:mcp", "Serve the agents and skills as MCP tools", *serving)
    mcp.add_argument("--http", action="store_true", help="in place of stdio; --port implies it")
    serve = command(
        "serve", "serving:serve", "Serve the web console, the HTTP API and A2A", *serving
    )
    serve.add_argument("--url", help="where clients reach it, if behind a proxy")
    worker = command(
        "worker", "working:worker", "Run a pool's sessions", "folder", "cluster", "store"
    )
    worker.add_argument(
        "--concurrency", type=int, default=100, metavar="N", help="sessions at once (default: 100)"
    )
    worker.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    worker.add_argument("--port", type=int, help="serve /health here")
    init = command("init", "scaffold:init", "Start a project, a skill or an agent")
    init.add_argument("words", nargs="*", metavar="[DIR | skill NAME | agent NAME]")
    init.add_argument("-C", dest="folder", metavar="DIR", help="the project folder")
    init.add_argument("--example", metavar="NAME", help="write out an example, such as purchase")

    words = list(sys.argv[1:] if argv is None else argv)
    if words and words[0] in commands.choices:  # Flags may then stand between positional words.
        return commands.choices[words[0]].parse_intermixed_args(words[1:])
    return top.parse_args(words or ["--help"])


def _stored_session(parser: ArgumentParser) -> None:
    parser.add_argument("session", metavar="ID")
    _folder(parser, default="the session's own")


def _folder(parser: ArgumentParser, default: str = ".") -> None:
    parser.add_argument(
        "-C", dest="folder", metavar="DIR", help=f"the project folder (default: {default})"
    )
    parser.add_argument(
        "--trust", action="store_true", help="let the folder run its code and widen settings"
    )


def _launch(parser: ArgumentParser) -> None:
    parser.add_argument("--agent", help="the main agent")
    parser.add_argument("--model", help="the main agent's model, as provider:name")
    for verb in ("allow", "deny"):
        parser.add_argument(
            f"--{verb}", action="append", default=[], metavar="RULE", help="such as 'Bash(git *)'"
        )
    parser.add_argument("--permission-mode", choices=MODES, metavar="MODE", help=", ".join(MODES))
    parser.add_argument("--sandbox", choices=("on", "off"), help="for commands (default: on)")
    parser.add_argument(
        "--fail-on-denied", action="store_true", help="exit with 1 if any call was denied"
    )
    _limits(parser)
    _cluster(parser)


def _cluster(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--queue", metavar="NAME", help="the pool of workers, in place of [cluster]"
    )
    parser.add_argument("--temporal", metavar="HOST:PORT", help="default: $TEMPORAL_ADDRESS")
    parser.add_argument("--namespace", help="Temporal's (default: $TEMPORAL_NAMESPACE)")


def _limits(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--limit", action="append", default=[], metavar="NAME=N", help="such as requests=1000"
    )


def _listen(parser: ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    parser.add_argument("--port", type=int, help="default: 8000")


_GROUPS: dict[str, Callable[[ArgumentParser], object]] = {
    "folder": _folder,
    "launch": _launch,
    "limits": _limits,
    "listen": _listen,
    "cluster": _cluster,
    "id": _stored_session,
    "request": lambda parser: parser.add_argument(
        "request", nargs="?", metavar="REQUEST", help="may be left out when only one is open"
    ),
    "store": lambda parser: parser.add_argument(
        "--store", help="default: $RETINUE_STORE, else a file in your state folder"
    ),
    "json": lambda parser: parser.add_argument(
        "--json", action="store_true", help="print one JSON value, and nothing else"
    ),
}
