"""A skill as a search reads it."""

import re
from contextlib import suppress

from retinue.errors import ConfigError
from retinue.search.index import Document
from retinue.skills.skill import Skill

OPENING = 3000
_HEADING = re.compile(r"\n#{1,4} +([^\n]*)")
_CODE = re.compile(r"```.*?```", re.DOTALL)


def document_of(skill: Skill) -> Document:
    prose = ""
    with suppress(ConfigError):  # It has gone since it was listed.
        prose = _CODE.sub("", skill.instructions)
    headings = " ".join(_HEADING.findall(f"\n{prose}"))[:2000]
    return Document(skill.name, skill.description, headings, prose[:OPENING])
