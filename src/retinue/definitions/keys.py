"""The header keys that mean something to us, however they are spelt."""

import re
from difflib import get_close_matches
from functools import lru_cache

TOOL_LISTS = ("tools", "allowed-tools")
RESTRICTIONS = (
    *TOOL_LISTS, "disallowedTools", "disable-model-invocation", "user-invocable", "permission",
    "permissionMode", "sandbox_mode",
)  # fmt: skip
TEXTS = ("name", "description", "argument-hint", "when_to_use")
FLAGS = {
    # Each with the value that is safe when the file's own cannot be read.
    "disable-model-invocation": True, "user-invocable": False, "background": False,
    "disable": False, "hidden": False, "infer": False, "omitClaudeMd": False,
    "transfer-back": False,
}  # fmt: skip
NAME_LISTS = ("skills", "transfers", "arguments", "agents", "steps")
KNOWN = (
    *RESTRICTIONS, *TEXTS, *FLAGS, *NAME_LISTS, "model", "inputs", "output", "output-key",
    "after-turn", "context", "agent", "effort", "maxTurns", "isolation", "memory", "hooks",
    "mcpServers", "kind", "agent_card_url", "auth", "developer_instructions", "flow", "mode",
    "color", "license", "compatibility", "metadata", "version", "max-rounds", "result",
)  # fmt: skip


def _squeeze(key: str) -> str:
    return key.lower().replace("-", "").replace("_", "").replace(" ", "")


_SPELLINGS = {_squeeze(key): key for key in KNOWN} | {
    "userinvokable": "user-invocable",
    "modelreasoningeffort": "effort",
    "maxsteps": "maxTurns",
}
_SQUEEZED_RESTRICTIONS = [_squeeze(key) for key in RESTRICTIONS]


@lru_cache(maxsize=1024)
def usual_key(key: str) -> str:
    return _SPELLINGS.get(_squeeze(key.strip()), key)


@lru_cache(maxsize=1024)
def misspelt_restriction(key: str) -> str | None:
    """The restriction that an unknown key was surely meant to be."""
    if key in KNOWN:
        return None
    if key == "<<" or re.search("(allow|permit|enable).*tool|tool.*(allow|white)", _squeeze(key)):
        return "disallowedTools" if "dis" in key.lower() else "tools"
    if re.search("(exclu|den[yi]|block|forbid|disable).*tool|tool.*(den[yi]|black)", _squeeze(key)):
        return "disallowedTools"
    near = get_close_matches(_squeeze(key), _SQUEEZED_RESTRICTIONS, n=1, cutoff=0.8)
    return _SPELLINGS[near[0]] if near and abs(len(near[0]) - len(_squeeze(key))) <= 2 else None


_BOTH = {
    *TOOL_LISTS, "name", "description", "model", "disallowedTools", "inputs", "output",
    "output-key", "license", "compatibility", "metadata", "effort", "hooks", "maxTurns",
}  # fmt: skip
HONOURED = {
    "skill": _BOTH | {
        "when_to_use", "argument-hint", "arguments", "disable-model-invocation", "user-invocable",
        "context", "agent",
    },
    "agent": _BOTH | {
        "skills", "permission", "permissionMode", "sandbox_mode", "background", "isolation",
        "memory", "transfers", "after-turn", "transfer-back", "flow", "steps", "max-rounds",
        "result", "disable-model-invocation", "disable", "infer", "mode", "agents",
        "mcpServers", "kind", "agent_card_url", "auth",
    },
}  # fmt: skip
"""The keys that take effect, or that only inform. `retinue check` lists a file's others."""
