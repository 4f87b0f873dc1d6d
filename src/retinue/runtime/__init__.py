"""The kernel: tools, the agent loop, and the fold and the driver that make them durable."""
