"""AskUserQuestion."""

from dataclasses import dataclass, field
from typing import Any

from retinue.errors import ToolError
from retinue.events import Outcome
from retinue.permissions.policy import Policy
from retinue.runtime.context import Context
from retinue.runtime.frame import frame_of
from retinue.workspace.tools.base import WorkspaceTool


@dataclass
class Option:
    label: str
    description: str = ""


@dataclass
class Question:
    question: str
    header: str = ""
    options: list[Option] = field(default_factory=list)
    multiSelect: bool = False


class AskUserQuestion(WorkspaceTool):
    """The tool with which a model puts questions to the user."""

    description = "Ask the user up to four questions, when only they can decide."
    kind = "flow"
    read_only = True
    fields = {"questions": list[Question]}

    async def run(self, ctx: Context, values: Any) -> Outcome:
        questions: list[Question] = values["questions"]
        if not 1 <= len(questions) <= 4:
            raise ToolError("Ask one to four questions.")
        # A question that was put stays open, as an approval does.
        if "dontAsk" in Policy.at(ctx).modes and not frame_of(ctx).run.history.asked.get(ctx.path):
            return Outcome(status="denied", note="Not run. Nobody can be asked, so decide alone.")
        lines = []
        for asked in questions:
            lines.append(f"{asked.question} (one or more)" if asked.multiSelect else asked.question)
            for number, option in enumerate(asked.options, 1):
                lines.append(f"  {number}. {option.label}: {option.description}".rstrip(": "))
        answer = await ctx.ask("\n".join(lines))
        if answer is None:
            return Outcome(status="denied", note="The user chose not to answer.")
        labels = {str(n): option.label for n, option in enumerate(questions[0].options, 1)}
        picks = answer.replace(",", " ").split()
        numeric = any(label.isdigit() for label in labels.values())
        if len(questions) == 1 and picks and not numeric and all(pick in labels for pick in picks):
            answer = ", ".join(labels[pick] for pick in picks)
        return Outcome(f"The user answered: {answer}")
