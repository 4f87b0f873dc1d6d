"""From a folder to an agent: settings, trust, discovery and wiring."""

from retinue.project.launch import LaunchOptions
from retinue.project.project import Project
from retinue.project.team import load_tasks

__all__ = ["LaunchOptions", "Project", "load_tasks"]
