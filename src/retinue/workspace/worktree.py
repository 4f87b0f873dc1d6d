"""`isolation: worktree`: a sub-agent works in a git worktree of its own."""

import os
from hashlib import sha256

import platformdirs
from msgspec.structs import replace

from retinue.events import Outcome
from retinue.runtime.context import Context
from retinue.runtime.conversation import Conversation
from retinue.runtime.extension import Hook, NextTurn
from retinue.runtime.frame import frame_of
from retinue.runtime.functions import in_thread
from retinue.runtime.slots import Slot
from retinue.workspace.git import git, refuse_filters
from retinue.workspace.sandbox.tripwire import expect_change
from retinue.workspace.workspace import ROOTS, Workspace

TREE = Slot("worktree", tuple[str, str])
"""The name of a conversation's worktree, and the commit that it began from."""


class Worktree(Hook):
    """A hook that runs an agent in a git worktree of its own.

    The worktree starts from HEAD, lasts through pauses, and is removed if the agent changed
    nothing.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    async def turn(self, ctx: Context, prompt: str, proceed: NextTurn) -> Outcome:
        if self not in frame_of(ctx).agent.own_hooks:
            return await proceed(ctx, prompt)
        root = self._workspace.root
        if not (tree := TREE.get(ctx)):
            call = f"{frame_of(ctx).run.setup.store}{ctx.idempotency_key}"
            head = await in_thread(lambda: git(root, "rev-parse", "HEAD"))
            tree = sha256(call.encode()).hexdigest()[:12], head.strip()
            TREE.set(ctx, tree)
        name, base = tree
        folder = os.path.realpath(
            os.path.join(platformdirs.user_data_dir("retinue"), "trees", name)
        )
        branch = f"retinue/{name}"
        ROOTS.set(ctx, await in_thread(lambda: self._open(folder, branch, base)))
        Conversation(ctx).remark(
            f"Any changes are in the worktree {folder}, on the branch {branch}."
        )
        try:
            outcome = await proceed(ctx, prompt)
        except BaseException as error:
            if (
                isinstance(error, Exception) or frame_of(ctx).record.outcome
            ):  # It has ended, not paused.
                await in_thread(lambda: self._remove_if_unchanged(folder, branch, base))
            raise
        if await in_thread(lambda: self._remove_if_unchanged(folder, branch, base)):
            return outcome
        note = f"{outcome.note} Its changes are in the worktree {folder}, on the branch {branch}."
        return replace(outcome, note=note.strip())

    def _open(self, folder: str, branch: str, base: str) -> tuple[str, ...]:
        root = self._workspace.root
        if not self._workspace.trusted:
            refuse_filters(root)
        if not os.path.exists(f"{folder}/.git"):
            common = git(root, "rev-parse", "--path-format=absolute", "--git-common-dir")
            expect_change(f"{common}/worktrees")
            start = [branch] if git(root, "branch", "--list", branch) else ["-b", branch, base]
            git(root, "worktree", "add", "--force", folder, *start)
        inner = os.path.normpath(os.path.join(folder, git(root, "rev-parse", "--show-prefix")))
        os.makedirs(inner, exist_ok=True)
        own = git(folder, "rev-parse", "--path-format=absolute", "--git-common-dir", "--git-dir")
        return inner, *own.splitlines()

    def _remove_if_unchanged(self, folder: str, branch: str, base: str) -> bool:
        status = git(folder, "status", "--porcelain", "--ignored", "--ignore-submodules")
        if status or git(folder, "rev-parse", "HEAD", branch).split() != [base, base]:
            return False
        git(self._workspace.root, "worktree", "remove", folder)
        git(self._workspace.root, "branch", "-D", branch)
        return True
