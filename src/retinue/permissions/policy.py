"""The permission policy: deny rules first, then ask rules, then allow rules, then the mode."""

import os
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, get_args

from msgspec import Struct

from retinue.definitions.tool_lists import split_outside_parentheses
from retinue.errors import ConfigError
from retinue.permissions.rules import Access, Rule
from retinue.runtime.context import Context
from retinue.runtime.extension import Call, Hook
from retinue.runtime.frame import frame_of
from retinue.runtime.names import choices

Mode = Literal["default", "acceptEdits", "plan", "dontAsk", "bypassPermissions"]
MODES: tuple[Mode, ...] = get_args(Mode)
NARROWING = ("default", "plan", "dontAsk")
Rules = str | Iterable[str]


class Permissions(Hook):
    """Rules and a mode. Put it in `hooks`, and it reaches every agent below.

    A mode that is set further down can only narrow one that is set above.

    Args:
        source: The folder to which a path rule that starts with one `/` is relative.
    """

    def __init__(
        self,
        *,
        allow: Rules = (),
        ask: Rules = (),
        deny: Rules = (),
        mode: Mode | None = None,
        source: str | os.PathLike[str] = "",
    ) -> None:
        if mode is not None and mode not in MODES:
            raise ConfigError(f"{mode!r} is not a permission mode. {choices(str(mode), MODES)}")
        self.mode = mode
        self.unattended = mode == "dontAsk"
        self.allow = parse_rules(allow, False, os.fspath(source))
        self.ask = parse_rules(ask, True, os.fspath(source))
        self.deny = parse_rules(deny, True, os.fspath(source))


def parse_rules(rules: Rules, restricts: bool, source: str = "") -> list[Rule]:
    lists = [rules] if isinstance(rules, str) else rules
    texts = (text for listed in lists for text in split_outside_parentheses(listed, ", "))
    return [Rule.parse(text, restricts, source) for text in texts]


class Verdict(NamedTuple):
    """The policy's decision on an access, with its reason."""

    action: Literal["allow", "ask", "deny"]
    why: str = ""


ALLOW = Verdict("allow")


def strictest(verdicts: Iterable[Verdict]) -> Verdict:
    order = ("allow", "ask", "deny")
    return max(verdicts, key=lambda v: (order.index(v.action), bool(v.why)), default=ALLOW)


class Policy(Struct, frozen=True):
    """Every `Permissions` above a call, as one."""

    allow: Sequence[Rule]
    ask: Sequence[Rule]
    deny: Sequence[Rule]
    modes: Sequence[Mode]

    @classmethod
    def at(cls, ctx: Context) -> Policy:
        policy: Policy | None = frame_of(ctx).hooks.memo.get(cls)
        if policy is None:
            layers = frame_of(ctx).hooks.of(Permissions)
            policy = frame_of(ctx).hooks.memo[cls] = cls(
                [rule for layer in layers for rule in layer.allow],
                [rule for layer in layers for rule in layer.ask],
                [rule for layer in layers for rule in layer.deny],
                [layer.mode for layer in layers if layer.mode] or ["default"],
            )
        return policy

    @property
    def restricts(self) -> bool:
        """Whether it can stop a call that is free."""
        return bool(self.deny or self.ask) or "plan" in self.modes

    def allowing(self, ctx: Context) -> list[Rule]:
        """Return the allow rules, with what was granted for the session or the turn."""
        granted = [rule for rules in frame_of(ctx).run.history.grants.values() for rule in rules]
        return [
            *self.allow,
            *(Rule.parse(t, False) for t in (*granted, *frame_of(ctx).record.turn.grants)),
        ]

    def restriction(self, call: Call | None, tool: str, access: Access) -> Verdict | None:
        if rule := next((r for r in self.deny if r.matches(call, tool, access)), None):
            return Verdict("deny", f"The rule {rule.text} denies it.")
        if rule := next((r for r in self.ask if r.matches(call, tool, access)), None):
            return Verdict("ask", f"The rule {rule.text} asks for approval.")
        return None

    def judge(self, ctx: Context, call: Call | None, tool: str, access: Access) -> Verdict:
        restriction = self.restriction(call, tool, access)
        if restriction and restriction.action == "deny":
            return restriction
        changes = (
            call
            and (call.tool.changes or call.tool.kind in ("read", "effect"))
            and not call.tool.read_only
        )
        if changes and "plan" in self.modes:
            return Verdict("deny", "Plan mode allows no changes.")
        advice = call.advice if call else ""
        unverifiable = access.needs == "operator" and any(
            rule.names(tool) for rule in (*self.deny, *self.ask)
        )
        if access.insist or unverifiable or advice == "ask":
            return Verdict("ask", access.why)
        if restriction:
            return restriction
        if access.free or advice == "allow":
            return ALLOW
        if all(_lets_through(mode, access) for mode in self.modes):
            return ALLOW
        if any(rule.matches(call, tool, access) for rule in self.allowing(ctx)):
            return ALLOW
        return Verdict("ask", access.why)


def _lets_through(mode: Mode, access: Access) -> bool:
    return mode == "bypassPermissions" or (mode == "acceptEdits" and access.is_ordinary_edit)
