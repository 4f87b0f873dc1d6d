"""What the wire formats share: connections, retries and the reading of a stream."""
