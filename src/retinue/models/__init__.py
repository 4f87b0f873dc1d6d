"""Models: one file for each wire format. They know nothing of agents."""

from retinue.models.base import Model, ModelRequest, Sink, ToolSpec
from retinue.models.resolve import Models

__all__ = ["Model", "ModelRequest", "Models", "Sink", "ToolSpec"]
