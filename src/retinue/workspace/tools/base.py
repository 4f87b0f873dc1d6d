"""What the workspace's tools share."""

from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar

from retinue.messages import Json
from retinue.permissions.governed import Governed
from retinue.runtime.fields import Parameter, shape_of

if TYPE_CHECKING:
    from retinue.runtime.schema import Shape
    from retinue.workspace.workspace import Workspace


def optional(annotation: Any, description: str = "") -> Parameter:
    return Parameter(annotation, description, None)


class WorkspaceTool(Governed):
    fields: ClassVar[dict[str, Any]]
    """Parameter names are Claude Code's, since people's hooks read them."""

    def __init__(self, workspace: Workspace) -> None:
        self.name = type(self).__name__
        self.workspace, self.companion = workspace, workspace.companion

    @property
    def shape(self) -> Shape:
        return _shape(type(self))

    def validate(self, arguments: Json) -> Any:
        """Models write null for an argument that they mean to leave out."""
        return super().validate(
            {key: value for key, value in arguments.items() if value is not None}
        )


@cache
def _shape(tool: type[WorkspaceTool]) -> Shape:
    return shape_of(tool.fields, tool.__name__)
