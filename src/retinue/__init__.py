"""Run teams of LLM agents written as Markdown files, durably, on any model."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from retinue.callbacks import Callbacks as Callbacks
    from retinue.delegation.flows import flow as flow
    from retinue.delegation.patterns import loop as loop
    from retinue.delegation.patterns import parallel as parallel
    from retinue.delegation.patterns import sequence as sequence
    from retinue.delegation.tasks import Tasks as Tasks
    from retinue.errors import RetinueError as RetinueError
    from retinue.errors import ToolError as ToolError
    from retinue.events import Event as Event
    from retinue.events import Outcome as Outcome
    from retinue.events import Request as Request
    from retinue.events import TextDelta as TextDelta
    from retinue.messages import Media as Media
    from retinue.messages import Reply as Reply
    from retinue.models import Model as Model
    from retinue.models import ModelRequest as ModelRequest
    from retinue.permissions import Permissions as Permissions
    from retinue.runtime.agent import Agent as Agent
    from retinue.runtime.context import Context as Context
    from retinue.runtime.conversation import Conversation as Conversation
    from retinue.runtime.extension import Call as Call
    from retinue.runtime.extension import Hook as Hook
    from retinue.runtime.extension import Tool as Tool
    from retinue.runtime.extension import Toolset as Toolset
    from retinue.runtime.functions import tool as tool
    from retinue.runtime.limits import Limits as Limits
    from retinue.runtime.slots import Slot as Slot
    from retinue.session.pool import Cluster as Cluster
    from retinue.session.result import Result as Result
    from retinue.session.session import Session as Session
    from retinue.session.store import Store as Store
    from retinue.session.sync import run as run
    from retinue.skills import Skill as Skill
    from retinue.skills import Skills as Skills
    from retinue.workspace import Workspace as Workspace
else:
    # Each name is imported on first use, so that a program pays only for what it uses.
    _MODULES = {
        "session.sync": "run",
        "callbacks": "Callbacks",
        "session.pool": "Cluster",
        "delegation.flows": "flow",
        "delegation.patterns": "loop parallel sequence",
        "delegation.tasks": "Tasks",
        "errors": "RetinueError ToolError",
        "events": "Event Outcome Request TextDelta",
        "messages": "Media Reply",
        "models": "Model ModelRequest",
        "permissions": "Permissions",
        "session.result": "Result",
        "runtime.agent": "Agent",
        "runtime.context": "Context",
        "runtime.conversation": "Conversation",
        "runtime.slots": "Slot",
        "runtime.functions": "tool",
        "runtime.limits": "Limits",
        "runtime.extension": "Call Hook Tool Toolset",
        "session.session": "Session",
        "skills": "Skill Skills",
        "session.store": "Store",
        "workspace": "Workspace",
    }
    _HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'retinue' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"retinue.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
