"""The chat's loop. The session runs beside the input line, so one can always type."""

import asyncio
import re
import signal
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace
from prompt_toolkit.patch_stdout import patch_stdout
from rich.console import Group
from rich.table import Table
from rich.text import Text

from retinue.cli.asking import Action, dialogue
from retinue.cli.chat.editor import Editor
from retinue.cli.chat.view import View
from retinue.cli.drawing import dollars, tokens
from retinue.cli.live import tree_line
from retinue.cli.opening import session_in
from retinue.cli.terminal import inert, one_line
from retinue.errors import ConfigError, RetinueError, UnknownSession
from retinue.events import Request
from retinue.messages import Usage
from retinue.models.prices import total
from retinue.project import LaunchOptions, Project
from retinue.session.feed import Feed
from retinue.session.pages import TURNS, recent_events
from retinue.session.session import Session
from retinue.session.store import Store
from retinue.tree import CallTree

COMMANDS = {
    "/agents": "List the agents",
    "/skills": "List the skills; /NAME starts one",
    "/tasks": "List the background tasks",
    "/requests": "Put the requests that you left for later",
    "/model": "Show the model, or change it: /model provider:name",
    "/cost": "Show this session's tokens and cost",
    "/compact": "Replace the conversation with a summary",
    "/resume": "Go on after a crash or a provider's failure",
    "/help": "List these",
    "/exit": "Leave, as Ctrl-D does",
}
REPLAYED = 300
"""How many of a reopened session's latest events are shown."""


class Chat:
    """One chat at the terminal: it reads input, runs commands and puts requests to the user."""

    def __init__(
        self, project: Project, launch: LaunchOptions, id: str | None, store: Store
    ) -> None:
        self._project = project
        self._launch = launch
        self._session = session_in(project, launch, id, store)
        self._feed = Feed(store)
        self.view = View()
        self._agents = {f"@{one.name}": one.description for one in project.team.tasks}
        self._skills = {
            f"/{name}": file.description or ""
            for name, file in project.team.skill_files.items()
            if not file.error and file.flag("user-invocable", True)
        }
        self._work: set[asyncio.Task[None]] = set()
        self._later: set[str] = set()
        self._asking = ""

    async def run(self) -> None:
        self._note(f"{self._session.agent.name}, in session {self._session.id}. Try /help.")
        await self._catch_up()
        earlier = [turn.arguments["prompt"] for turn in self.view.tree.turns]
        self._editor = Editor(self._agents | self._skills | COMMANDS, earlier)
        for number in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._editor.close)
        if earlier and (await self._session.store.info(self._session.id)).status == "interrupted":
            self._note("This session was interrupted. /resume goes on with it.")
        with patch_stdout():  # It also defuses escapes in what tools print.
            self._watcher = asyncio.create_task(self._watch())
            try:
                with suppress(EOFError):
                    while True:
                        await self._step()
            finally:
                if self._work:
                    await self._session.suspend()
                self._watcher.cancel()

    async def _step(self) -> None:
        try:
            if request := self._next_request():
                await self._put(request)
            elif line := await self._editor.read(partial(self.view.live, "> ")):
                await self._take(line)
        except KeyboardInterrupt:
            if self._work or self.view.requests:
                self._start(Session.cancel)
        except RetinueError as error:
            self._note(str(error), "red")

    def _next_request(self) -> Request | None:
        return next((one for one in self.view.requests if one.id not in self._later), None)

    async def _put(self, request: Request) -> None:
        self._later.add(request.id)
        self.view.print_request(request)
        options = re.findall(r"(?m)^  \d+\. ([^:\n]+)", request.message)
        menu = options if request.kind == "question" else []
        talk = dialogue(request)
        self._asking = request.id
        try:
            question = next(talk)
            while True:
                answer = await self._editor.read(partial(self.view.live, question), menu)
                if request not in self.view.requests:
                    return self._note("That was settled elsewhere.")
                question = talk.send(answer)
        except StopIteration as ended:
            if ended.value:
                self._start(ended.value, request.id)
            else:
                self._note("/requests puts it again. It stays open while you talk.")
        finally:
            self._asking = ""

    async def _take(self, line: str) -> None:
        match line.split():
            case ["/exit"]:
                raise EOFError
            case ["/help"]:
                self._list(COMMANDS)
            case ["/agents"]:
                self._list(self._agents)
            case ["/skills"]:
                self._list(self._skills)
            case ["/tasks"]:
                lines = [tree_line("", task) for task in self.view.tasks]
                self.view.print(Group(*lines) if lines else Text("None.", "dim"))
            case ["/requests"]:
                self._later.clear()
            case ["/resume"]:
                self._start(Session.resume)
            case ["/cost"]:
                await self._show_cost()
            case ["/model"]:
                self._note(self._model_of(self._session, self._launch))
            case ["/model", model]:
                self._change_model(model)
            case _:
                if self._work:
                    self._note(f"Sent: {one_line(line, 60)}")
                self._start(partial(Session.send, prompt=line))

    @staticmethod
    def _model_of(session: Session[Any], launch: LaunchOptions) -> str:
        """Return the name of a session's model.

        On a pool, only the workers have the keys with which to build it.
        """
        return (launch.model or "the workers' default") if session.cluster else session.model.name

    def _change_model(self, model: str) -> None:
        if self._work:
            raise ConfigError("The model can change between turns. Ctrl-C stops this one.")
        launch = replace(self._launch, model=model)
        session = session_in(self._project, launch, self._session.id, self._session.store)
        self._note(f"The model is now {self._model_of(session, launch)}.")
        self._session = session
        self._launch = launch

    def _start(self, action: Action, request: str = "") -> None:
        async def work() -> None:
            try:
                async for _ in self._feed.relay(self._session, action(self._session)):
                    pass
            except RetinueError as error:
                self._note(str(error), "red")
            await self._catch_up()
            self._later.discard(request)  # If it is still open, the answer did not fit.
            self._changed()

        self._work.add(task := asyncio.create_task(work()))
        task.add_done_callback(self._work.discard)

    async def _watch(self) -> None:
        """Show what the session does, also when another process moves it on."""
        async for event in self._feed.follow(self._session.id, self.view.seen, may_be_new=True):
            if event.seq == 0 or event.seq > self.view.seen:
                self.view.apply(event)
            if event.seq:
                self._changed()

    async def _show_cost(self) -> None:
        turns = CallTree(await self._session.events() if self.view.seen else []).turns
        usage = sum((turn.total_usage() for turn in turns), Usage())
        cost = dollars(total([turn.cost(below=True) for turn in turns]))
        self._note(f"{usage.requests} model requests; tokens: {tokens(usage)}; {cost}")

    async def _catch_up(self) -> None:
        with suppress(UnknownSession):
            if self.view.seen:
                stored = await self._session.events(self.view.seen)
            else:
                stored = await recent_events(self._session.store.reader(self._session.id), TURNS)
            for event in stored:
                if event.seq > self.view.seen:
                    self.view.apply(event, quietly=event.seq <= stored[-1].seq - REPLAYED)

    def _changed(self) -> None:
        if self._asking and all(one.id != self._asking for one in self.view.requests):
            self._editor.leave()
        elif self._next_request():
            self._editor.leave_if_empty()

    def _list(self, described: dict[str, str]) -> None:
        table = Table.grid(padding=(0, 2))
        for name, about in described.items():
            table.add_row(Text(one_line(name, 60), "bold"), Text(one_line(about, 120)))
        self.view.print(table if described else Text("None.", "dim"))

    def _note(self, text: str, style: str = "dim") -> None:
        self.view.print(Text(inert(text), style))
