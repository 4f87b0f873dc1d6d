"""An MCP server on the official SDK, for the cases that public servers do not have."""

import os
import sys
from typing import Annotated

from mcp.server.mcpserver import Elicit, MCPServer, Resolve
from pydantic import BaseModel

server = MCPServer("peer")


class Colour(BaseModel):
    colour: str


def ask_colour() -> Elicit[Colour]:
    return Elicit("Which colour?", Colour)


@server.tool()
def paint(choice: Annotated[Colour, Resolve(ask_colour)]) -> str:
    return f"painted {choice.colour}"


@server.tool()
def facts() -> str:
    return f"{os.getpid()} {os.environ.get('GIVEN')} {os.environ.get('OPENAI_API_KEY')}"


@server.tool()
def crash() -> str:
    os._exit(1)


for number in range(int(sys.argv[1]) if sys.argv[1:] else 0):
    server.tool(f"extra_{number}", description=f"Handles topic{number}. " * 20)(lambda: "extra")

server.run()
