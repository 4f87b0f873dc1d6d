"""From a folder to an agent: settings, trust, discovery and wiring."""

from retinue.project.project import Launch, Project

__all__ = ["Launch", "Project"]
