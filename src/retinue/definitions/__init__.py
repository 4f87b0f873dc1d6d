"""Skill and agent files of every dialect, read into plain records."""

from retinue.definitions.record import Definition, Kind, Problem

__all__ = ["Definition", "Kind", "Problem"]
