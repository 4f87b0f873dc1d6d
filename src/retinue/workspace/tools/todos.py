"""TodoWrite."""

from dataclasses import dataclass
from typing import Any, Literal

from retinue.errors import ToolError
from retinue.events import Outcome
from retinue.runtime.context import Context
from retinue.runtime.conversation import Conversation
from retinue.workspace.tools.base import WorkspaceTool

SIGNS = {"pending": "[ ]", "in_progress": "[>]", "completed": "[x]"}


@dataclass
class Todo:
    content: str
    status: Literal["pending", "in_progress", "completed"]
    activeForm: str = ""


class TodoWrite(WorkspaceTool):
    """The tool with which a model replaces its to-do list."""

    description = "Replace your to-do list, for work of several steps."
    kind = "read"
    read_only = True
    fields = {"todos": list[Todo]}

    async def run(self, ctx: Context, values: Any) -> Outcome:
        todos: list[Todo] = values["todos"]
        if sum(todo.status == "in_progress" for todo in todos) > 1:
            raise ToolError("Only one item can be in_progress.")
        text = "\n".join(f"{SIGNS[todo.status]} {todo.content}" for todo in todos) or "(empty)"
        Conversation(ctx).pin("todos", "Your to-do list", text)
        return Outcome(text)
