"""What a skill may do as it loads: run its !`command` snippets, and pre-approve its tools."""

import re
from contextlib import suppress

from retinue.definitions import Definition
from retinue.definitions.dialects import our_names, split_rule
from retinue.errors import ConfigError, ToolError
from retinue.events import Granted
from retinue.permissions.rules import Rule
from retinue.runtime.calls import make_call
from retinue.runtime.context import Context
from retinue.runtime.conversation import Conversation
from retinue.runtime.frame import frame_of
from retinue.skills.substitution import substitute, variables_of

SNIPPET = re.compile(r"(?<!\S)!`([^`\n]+)`|^```!\n(.*?)\n```$", re.DOTALL | re.MULTILINE)


async def render(ctx: Context, body: str, definition: Definition, arguments: str | None) -> str:
    """Fill in a skill's placeholders, and replace its snippets by their output.

    Snippets are found first, so that no argument or output can add one. Each is a Bash call.
    """
    variables = variables_of(definition, session=ctx.session)
    bash = Conversation(ctx).tools.get("Bash")
    body = body.replace("\0", "")
    outputs = []
    for snippet in SNIPPET.finditer(body):
        command = substitute(snippet[1] or snippet[2], definition, variables, arguments, shell=True)
        if bash is None:
            outputs.append(f"[`{command}` was not run: this agent has no Bash tool.]")
            continue
        outcome = await make_call(frame_of(ctx), bash, {"command": command})
        if outcome.status not in ("done", "failed"):
            raise ToolError(f"The skill {definition.name} needs `{command}`. {outcome.note}")
        outputs.append(outcome.text[:30_000])
    given = arguments and arguments.replace("\0", "")
    pieces = substitute(SNIPPET.sub("\0", body), definition, variables, given).split("\0")
    return "".join(piece + output for piece, output in zip(pieces, [*outputs, ""], strict=True))


def pre_approve(ctx: Context, definition: Definition) -> None:
    rules = []
    for entry in definition.tools or ():
        name, specifier = split_rule(substitute(entry, definition, variables_of(definition)))
        for ours in our_names(name) or [name]:
            with suppress(ConfigError):
                rules.append(Rule.parse(f"{ours}({specifier})" if specifier else ours, False).text)
    if fresh := tuple(rule for rule in rules if rule not in frame_of(ctx).record.turn.grants):
        frame_of(ctx).run.record(Granted(fresh, path=ctx.path))
