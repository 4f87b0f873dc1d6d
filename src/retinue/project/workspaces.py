"""The workspace that a project's settings and files call for."""

import os

from retinue.definitions.discovery import (
    is_inside,
    locate,
)
from retinue.project.folder import Folder
from retinue.workspace import Sandbox
from retinue.workspace.command_hooks import scripts_in
from retinue.workspace.workspace import Workspace


def workspace_for(folder: Folder, root: str) -> Workspace:
    """Build a project's workspace.

    It may read the skills, and must not change whatever the project itself runs.
    """
    own = folder.settings.sandbox
    users = folder.user.sandbox
    enabled = (
        own.enabled and users.enabled if folder.launch.sandbox is None else folder.launch.sandbox
    )
    modules = [*folder.modules, *folder.code.files]
    sources = [*folder.settings.skills, *folder.settings.agents, *folder.settings.plugins]
    files = [file for file in folder.files.found if file.scope != "built-in"]
    skills = {os.path.dirname(f.path) for f in files if f.kind == "skill" and not f.command}
    return Workspace(
        root,
        sandbox=Sandbox(enabled, own.network or users.network, [*own.env, *users.env]),
        readable=[
            *(skill for skill in skills if not is_inside(skill, root) or os.path.islink(skill)),
            *folder.files.plugins,
            *(os.path.join(folder.base, os.path.expanduser(path)) for path in own.readable),
            *users.readable,
        ],
        writable=[
            *(os.path.join(folder.base, os.path.expanduser(path)) for path in own.writable),
            *users.writable,
            *folder.claude.folders,
        ],
        protected=[
            *modules,
            *(os.path.join(os.path.dirname(module), "__pycache__") for module in modules),
            *(locate(source, folder.base) for source in sources),
            *folder.claude.scripts,
            *scripts_in([folder.servers, [f.fields.get("mcpServers") for f in files]], folder.base),
            *(
                path
                for f in files
                if "hooks" in f.fields
                for path in scripts_in(f.fields["hooks"], folder.folder)
            ),
            *(
                f"{plugin}/{name}"
                for plugin in folder.files.plugins
                for name in ("hooks", "commands", "agents", "skills")
            ),
        ],
        trusted=folder.trusted,
    )
