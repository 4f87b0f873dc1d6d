"""Scripts for the examples."""

from retinue.testing import call


def transfer(name):
    return call("transfer_to_agent", agent_name=name)


REVIEW = {
    "You lead a code review": [
        [
            call("Task", description="Review", prompt="Review it", subagent_type=f"{side}-reviewer")
            for side in ("style", "security", "test")
        ],
        lambda seen: " ".join(seen.results),
    ],
    "reviewer": [call("Glob", pattern="*.toml"), lambda seen: seen.results[0]],
}
CONTENT = {
    "You coordinate": [transfer("researcher"), "Here is the research.", transfer("post-writer")],
    "You research": [call("searcher", context="sodium?"), lambda seen: f"Found: {seen.results[0]}"],
    "You search": ["SODIUM IS CHEAP"],
    "You write social": [lambda seen: f"Post, informed: {'SODIUM IS CHEAP' in seen.text}"],
}
