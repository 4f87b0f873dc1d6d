"""`ctx.state`: the JSON data that a session's calls share."""
