"""Serving a team to other programs, over MCP and A2A."""
