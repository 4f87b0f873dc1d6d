"""Run teams of LLM agents written as Markdown files, durably, on any model."""

from retinue.blocking import run
from retinue.errors import RetinueError, ToolError
from retinue.events import Event, Outcome, Request, TextDelta
from retinue.result import Result
from retinue.runtime.agent import Agent
from retinue.runtime.context import Context
from retinue.runtime.functions import tool
from retinue.runtime.hooks import Hook
from retinue.runtime.limits import Limits
from retinue.runtime.tool import Call
from retinue.session import Session
from retinue.skills import Skill, Skills
from retinue.store import Store

__all__ = [
    "Agent",
    "Call",
    "Context",
    "Event",
    "Hook",
    "Limits",
    "Outcome",
    "Request",
    "Result",
    "RetinueError",
    "Session",
    "Skill",
    "Skills",
    "Store",
    "TextDelta",
    "ToolError",
    "run",
    "tool",
]
__version__ = "0.1.0"
