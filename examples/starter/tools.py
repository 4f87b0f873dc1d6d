"""Each @tool here joins the pool from which agents and skills name their tools."""

from datetime import datetime

from retinue import tool


@tool(read_only=True)
def current_time() -> str:
    """Get today's date and the local time."""
    return datetime.now().astimezone().strftime("%A %d %B %Y, %H:%M %Z")
