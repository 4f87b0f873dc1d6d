"""Other products' tool names, as ours."""

import re

_EDIT = ("Edit", "Write")
_SEARCH = ("Grep", "Glob")
_SHELL = ("Bash", "BashOutput", "KillShell")

_BY_ROLE: dict[tuple[str, ...], str] = {
    ("Read",): "read read_file read_many_files readFile NotebookRead view",
    ("Write",): "write write_file createFile createDirectory create",
    ("Edit",): "MultiEdit NotebookEdit replace patch",
    _EDIT: "edit editFiles apply_patch",
    ("Glob",): "glob LS list list_directory listDirectory fileSearch findTestFiles",
    ("Grep",): "grep grep_search search_file_content textSearch usages",
    _SEARCH: "search searchResults",
    ("Read", *_SEARCH): "codebase",
    ("Bash",): "bash run_shell_command runInTerminal terminalCommand",
    _SHELL: "execute shell terminal runCommands",
    ("BashOutput",): "getTerminalOutput",
    ("KillShell",): "KillBash",
    ("WebFetch",): "webfetch web_fetch fetch",
    ("WebSearch",): "websearch web_search google_web_search",
    ("WebFetch", "WebSearch"): "web",
    ("TodoWrite",): "todowrite todo todos write_todos",
    ("AskUserQuestion",): "askuserquestion ask_user question askQuestions",
    ("Skill",): "skill activate_skill",
    ("Task",): "task agent custom-agent invoke_agent runSubagent",
}
_OURS = {theirs.lower(): ours for ours, names in _BY_ROLE.items() for theirs in names.split()}
_OURS_AS_SPELT = {name for names in _BY_ROLE for name in names}
_COPILOT_SETS = ("edit", "search", "read", "execute", "web", "runcommands", "agent", "vscode")


def split_rule(entry: str) -> tuple[str, str | None]:
    """Split a rule into its tool and its specifier: `Bash(git *)` gives `Bash` and `git *`."""
    name, parenthesis, rest = entry.partition("(")
    return name.strip(), rest.strip().removesuffix(")").strip() if parenthesis else None


def our_names(name: str) -> tuple[str, ...]:
    """The names or patterns that another product's name stands for."""
    if name in _OURS_AS_SPELT:
        return (name,)
    if ours := _OURS.get(name.lower()):
        return ours
    group, slash, member = name.rpartition("/")
    if slash and group.lower() in _COPILOT_SETS:
        return _OURS.get((group if member == "*" else member).lower(), ())
    if slash:
        return (f"mcp__{group.rpartition('/')[2]}__{member}",)
    if name == "mcp_*":
        return ("mcp__*",)
    if gemini := re.fullmatch(r"mcp_([^_]+)_(.+)", name):
        return (f"mcp__{gemini[1]}__{gemini[2]}",)
    if name.startswith("mcp__") and name.count("__") == 1:
        return (f"{name}__*",)
    return ()
