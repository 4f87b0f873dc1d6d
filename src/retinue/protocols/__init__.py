"""The MCP and A2A clients. Each imports its SDK only when it is used."""
