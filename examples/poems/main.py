"""A service with one skill: `python main.py "the sea"`."""

import sys

from retinue.service import Service, service, skills


@service
@skills("poem-writing")
class Poet(Service):
    """You are a poet."""

    def write(self, topic: str) -> str:
        """Write a poem about the topic."""
        raise NotImplementedError


if __name__ == "__main__":
    print(Poet().write(" ".join(sys.argv[1:]) or "the sea"))
