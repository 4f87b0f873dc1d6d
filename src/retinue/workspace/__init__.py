"""Built-in tools for files, commands and the web, under permission rules and a sandbox."""

from retinue.workspace.sandbox.plan import Sandbox
from retinue.workspace.workspace import Workspace

__all__ = ["Sandbox", "Workspace"]
