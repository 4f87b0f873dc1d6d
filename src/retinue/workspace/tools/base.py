"""What the workspace's tools share."""

from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from retinue.messages import Json
from retinue.permissions.governed import DeclaresAccess
from retinue.runtime.context import Context
from retinue.runtime.extension import Toolset
from retinue.runtime.shapes.fields import shape_of
from retinue.runtime.shapes.parameter import Parameter
from retinue.workspace.places import Places
from retinue.workspace.sandbox.plan import Sandbox

if TYPE_CHECKING:
    from retinue.runtime.shapes.schema import Shape


class Surroundings(Protocol):
    """What a tool needs of its workspace."""

    sandbox: Sandbox

    @property
    def companion(self) -> Toolset: ...

    def places(self, ctx: Context) -> Places: ...


def optional(annotation: Any, description: str = "") -> Parameter:
    return Parameter(annotation, description, None)


class WorkspaceTool(DeclaresAccess):
    """The base of the workspace's tools, each of which is named after its class."""

    fields: ClassVar[dict[str, Any]]
    """Its parameters. Their names are Claude Code's, since people's hooks read them."""

    def __init__(self, workspace: Surroundings) -> None:
        self.name = type(self).__name__
        self.workspace = workspace
        self.companion = workspace.companion

    @property
    def shape(self) -> Shape:
        return _shape(type(self))

    def validate(self, arguments: Json) -> Any:
        """Validate the arguments, dropping nulls.

        Models write null for an argument that they mean to leave out.
        """
        return super().validate(
            {key: value for key, value in arguments.items() if value is not None}
        )


@cache
def _shape(tool: type[WorkspaceTool]) -> Shape:
    return shape_of(tool.fields, tool.__name__)
