"""Trusting folders, and restricting the others. A folder is data until it is trusted."""

import os
from hashlib import sha256

from retinue.definitions import Definition
from retinue.definitions.discovery import is_inside
from retinue.models.resolve import names_provider
from retinue.permissions.policy import NARROWING
from retinue.project.settings import FILE, Confinement, Rules, Settings, user_folder
from retinue.runtime.limits import Limits
from retinue.skills.agents import mode_of


def _token(folder: str) -> str:
    return os.path.join(user_folder(), "trusted", sha256(os.fsencode(folder)).hexdigest()[:32])


def is_trusted(folder: str) -> bool:
    return os.path.exists(_token(folder))


def remember_trust(folder: str) -> None:
    os.makedirs(os.path.dirname(_token(folder)), mode=0o700, exist_ok=True)
    with open(_token(folder), "wb") as file:
        file.write(os.fsencode(folder) + b"\n")


def restrict(
    settings: Settings, base: str, root: str, limits: Limits, ignored: list[str]
) -> Settings:
    """Keep only the settings that narrow, and name the others in `ignored`."""

    def inside(sources: list[str]) -> list[str]:
        kept = []
        for source in sources:
            place = os.path.realpath(os.path.join(base, os.path.expanduser(source)))
            if is_inside(place, root) and not source.startswith("package:"):
                kept.append(source)
            else:
                ignored.append(f"the folder {source}")
        return kept

    ignored += [f"the code in {module}" for module in settings.tools or ()]
    model = settings.model
    if model and (names_provider(model) or ":" in model):
        ignored.append(f"the model {model}")
        model = None
    if settings.models:
        ignored.append("[models]")
    if settings.cluster:
        ignored.append("[cluster]")
    if settings.semantic_search:
        ignored.append("semantic_search")
    if settings.sandbox != Confinement():
        ignored.append("[sandbox]")
    lowered = {k: v for k, v in settings.limits.items() if v <= getattr(limits, k)}
    ignored += [f"the raised limit {name}" for name in settings.limits if name not in lowered]
    return Settings(
        name=settings.name,
        agent=settings.agent,
        model=model,
        tools=[],
        skills=inside(settings.skills),
        agents=inside(settings.agents),
        plugins=inside(settings.plugins),
        limits=lowered,
        permissions=restrict_rules(settings.permissions, FILE, ignored),
    )


def restrict_file(definition: Definition, ignored: list[str], mend: str = "Add --trust.") -> None:
    """Remove from a file's header whatever needs trust, and name that in `ignored`."""
    models = [definition.model] if isinstance(definition.model, str) else definition.model or []
    if any(map(names_provider, models)):
        ignored.append(f"the model of {definition.name}")
        definition.model_ignored = True
    if definition.text("kind") == "remote":
        ignored.append(f"the remote agent {definition.name}")
        definition.report("error", "kind", "A remote agent needs a trusted folder.", mend)
    withheld = [key for key in ("hooks", "mcpServers") if definition.fields.pop(key, None)]
    if definition.fields.get("memory") == "user":
        withheld.append("memory")
        del definition.fields["memory"]
    if mode_of(definition) not in (None, *NARROWING):
        withheld.append("permissionMode")
        del definition.fields["permissionMode"]
    ignored += [f"the {key} of {definition.name}" for key in withheld]


def restrict_rules(rules: Rules, source: str, ignored: list[str]) -> Rules:
    if rules.allow:
        ignored.append(f"the allow rules of {source}")
    if widens := rules.mode not in (None, *NARROWING):
        ignored.append(f"the mode {rules.mode}")
    return Rules(None if widens else rules.mode, [], rules.ask, rules.deny)
