"""A definition as an agent that has no tools yet."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from retinue.definitions import Definition
from retinue.definitions.dialects import our_names, split_rule
from retinue.errors import ConfigError
from retinue.models import Model
from retinue.permissions.delegates import SkillAgent
from retinue.permissions.policy import MODES, NARROWING, Mode, Permissions
from retinue.permissions.rules import Rule
from retinue.runtime.agent import Agent
from retinue.runtime.context import Context
from retinue.runtime.extension import Hook
from retinue.runtime.functions import ToolLike
from retinue.runtime.shapes.fields import Fields
from retinue.skills.snippets import SNIPPET, render
from retinue.skills.substitution import substitute, variables_of

log = logging.getLogger("retinue")

FORK_INSTRUCTIONS = "Carry out the task that you are given, then report the result."


def model_of(definition: Definition) -> str | None:
    """Return the model that a file names, or the first of a list. None if it is ignored."""
    if definition.model_ignored:
        return None
    return definition.model[0] if isinstance(definition.model, list) else definition.model


def max_turns_of(definition: Definition) -> int | None:
    turns = definition.text("maxTurns") or "".join(map(str, definition.fields.get("steps") or ()))
    return int(turns) if turns.isdecimal() else None


def warn_of_project_keys(definition: Definition, *keys: str) -> None:
    """Warn, where there is no project, of header keys that need one's trust or its agents."""
    for key in filter(definition.fields.get, keys):
        log.warning(f"{definition.path}: `{key}` is ignored, as it works only in a project folder.")


def typed_fields(definition: Definition, key: str) -> dict[str, Any] | None:
    """Return a header's `inputs` or `output` as a map of names to types, if it is one.

    Other products use these keys for prose, which is no schema and is passed over.
    """
    value = definition.fields.get(key)
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = {name: spec for item in value for name, spec in _named(item).items()}
    if isinstance(value, dict):
        return value
    if value:
        cause = f"`{key}` is ignored, since it is not a map of names to types."
        definition.report("warning", key, cause, "Write lines such as `price: number` under it.")
    return None


def _named(item: dict[str, Any]) -> dict[str, Any]:
    """Read one listed field: `- name: price` with its `type` beside it, or `- price: number`."""
    if "name" in item and len(item) > 1:
        return {str(item["name"]): {key: value for key, value in item.items() if key != "name"}}
    return item


def agent_from(
    definition: Definition,
    body: str,
    model: str | Model | None = None,
    inputs: Fields | None = None,
    output: Any = None,
) -> Agent[Any]:
    async def with_snippets(ctx: Context) -> str:
        return await render(ctx, body, definition, None)

    runs = definition.kind == "skill" and SNIPPET.search(body)
    after_turn: Any = (definition.text("after-turn") or "return").lower()
    try:
        agent = (SkillAgent if definition.kind == "skill" else Agent)(
            definition.name,
            with_snippets if runs else substitute(body, definition, variables_of(definition)),
            description=definition.description or "",
            model=model or model_of(definition),
            inputs=inputs or typed_fields(definition, "inputs"),
            output=output or typed_fields(definition, "output"),
            output_key=definition.text("output-key"),
            after_turn=after_turn,
            transfer_back=definition.flag("transfer-back", True),
            effort=definition.text("effort"),
            max_turns=max_turns_of(definition),
            hooks=restrictions_of(definition),
        )
    except ConfigError as error:
        key = next(
            (key for key in ("inputs", "output") if f"The {key}" in str(error)), "after-turn"
        )
        raise ConfigError(f"{definition.path}:{definition.lines.get(key, 1)}: {error}") from None
    return agent


def fork_of(definition: Definition, tools: Iterable[ToolLike], hooks: Sequence[Hook]) -> Agent[Any]:
    """The plain sub-agent whose task is a forked skill's text."""
    return Agent(
        definition.name,
        FORK_INSTRUCTIONS,
        model=model_of(definition),
        tools=tools,
        effort=definition.text("effort"),
        max_turns=max_turns_of(definition),
        hooks=hooks,
    )


def mode_of(definition: Definition) -> Mode | None:
    """Return the permission mode that a header sets, if any.

    A mode that we do not know is taken as the default, which widens nothing.
    """
    if definition.text("sandbox_mode") == "read-only":
        return "plan"
    if mode := definition.text("permissionMode"):
        return next((known for known in MODES if known.lower() == mode.lower()), "default")
    return None


def denials_of(definition: Definition, mode: Mode | None = None) -> Permissions:
    """Return a header's `disallowedTools` as deny rules."""
    rules = Permissions(mode=mode)
    for entry in definition.denied_tools:
        name = split_rule(entry)[0]
        rules.deny += [
            Rule(entry, ours, None, True, only_named=True) for ours in (name, *our_names(name))
        ]
    return rules


def restrictions_of(definition: Definition) -> list[Hook]:
    """What a header forbids, as rules, so that it reaches every descendant. It never widens."""
    mode = mode_of(definition)
    rules = denials_of(definition, mode if mode in NARROWING else None)
    permission = definition.fields.get("permission")
    for name, rule in permission.items() if isinstance(permission, dict) else ():
        # OpenCode lets the last match win, so its catch-all cannot be a deny rule here.
        for pattern, verdict in rule.items() if isinstance(rule, dict) else [("*", rule)]:
            listed = rules.deny if verdict == "deny" and pattern != "*" else rules.ask
            if verdict in ("ask", "deny"):
                spec = None if pattern == "*" else pattern
                listed += [Rule(f"{ours}({pattern})", ours, spec, True) for ours in our_names(name)]
    return [rules] if rules.mode or rules.deny or rules.ask else []
