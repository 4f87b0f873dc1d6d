"""The commands that move a session on: run, approve, deny, answer, resume and cancel."""

import asyncio
import shlex
import signal
import sys
import termios
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from retinue.cli.asking import Action, approve_with, dialogue
from retinue.cli.drawing import commands_for, describe
from retinue.cli.finding import check_folder
from retinue.cli.opening import launch_from_flags, open_session, stored_launch, without_agent
from retinue.cli.piped import read_prompt
from retinue.cli.terminal import ask, at_terminal, complain, output_reserved, print_json, say
from retinue.errors import ConfigError, RequestError, UnknownSession
from retinue.events import Request
from retinue.messages import Json, as_text, json_object
from retinue.project import LaunchOptions
from retinue.session.pages import recent_events
from retinue.session.result import Result
from retinue.session.session import Session
from retinue.session.store import Store

EXIT = {"done": 0, "failed": 1, "cancelled": 1, "paused": 3, "limited": 4}


def run(options: Namespace) -> int:
    prompt = read_prompt(options.prompt)
    if not prompt.strip():
        raise ConfigError('Give a prompt, as in: retinue run "Buy a desk lamp"')
    store = Store(options.store)
    launch = launch_from_flags(options, store)
    return _carry_out(
        options,
        launch,
        lambda: open_session(launch, options.session, store, may_ask=not options.json),
        lambda session: session.send(prompt),
    )


def approve(options: Namespace) -> int:
    changes = None if options.args is None else _changes(options.args)
    always = options.allow or options.always
    return _go_on(options, lambda session: approve_with(session, options.request, changes, always))


def deny(options: Namespace) -> int:
    return _go_on(options, lambda session: session.deny(options.request, options.reason))


def answer(options: Namespace) -> int:
    return _go_on(options, lambda session: session.answer(options.request, options.text))


def resume(options: Namespace) -> int:
    return _go_on(options, Session.resume)


def cancel(options: Namespace) -> int:
    """Cancel a session's turn.

    That runs nothing, so it also works where the agent cannot be rebuilt.
    """
    store = Store(options.store)
    info = asyncio.run(store.info(options.session))
    check_folder(info, options)
    session = without_agent(info, store)
    result = asyncio.run(session.cancel())
    if options.json:
        print_json(result.to_json())
    else:
        complain(f"Session {session.id} is {result.status}.")
    return EXIT[result.status]


def _changes(text: str) -> Json:
    if (changes := json_object(text)) is None:
        raise ConfigError("""Give the arguments as a JSON object, such as '{"price": 20}'.""")
    return changes


def _go_on(options: Namespace, action: Action) -> int:
    store = Store(options.store)
    info = asyncio.run(store.info(options.session))
    launch = stored_launch(options, info)

    def reopen() -> Session[Any]:
        if launch.cluster:
            if getattr(options, "limit", None):
                raise ConfigError("On a pool, raise a limit in the workers' retinue.toml.")
            return without_agent(info, store)
        try:
            return open_session(launch, options.session, store)
        except ConfigError as error:
            raise ConfigError(f"Session {options.session} cannot be rebuilt. {error}") from None

    return _carry_out(options, launch, reopen, action)


def _carry_out(
    options: Namespace, launch: LaunchOptions, opener: Callable[[], Session[Any]], action: Action
) -> int:
    interactive = at_terminal() and not options.json
    with output_reserved():
        session = opener()
        result = asyncio.run(_until_rest(session, action, interactive))
        with suppress(EOFError, KeyboardInterrupt):
            while interactive and result.pending and (chosen := _choose(result.pending[0])):
                try:
                    result = asyncio.run(_until_rest(session, chosen, interactive))
                except RequestError as error:
                    complain(str(error))
                    result = asyncio.run(session.result())
    if launch.fail_on_denied and result.denied and result.status == "done":
        result = replace(result, status="failed", error="A call was denied (--fail-on-denied).")
    _report(result, options.store and session.store.location)
    if options.json:
        print_json(result.to_json())
    elif result.output is not None:
        say(as_text(result.to_json()["output"]))
    return EXIT[result.status]


def _report(result: Result[Any], store: str | None) -> None:
    for denial in result.denied:
        complain(f"Denied: {denial.tool} {as_text(denial.arguments)[:300]}. {denial.reason}")
    for request in result.pending:
        complain(f"Paused. {describe(request)}\n{commands_for(request, result.session, store)}")
    session = shlex.quote(result.session)
    if result.status == "paused" and result.error:
        complain(f"Part of it has stopped. {result.error} To go on: retinue resume {session}")
    elif result.status == "paused" and not result.pending:
        complain(f"Suspended. To go on: retinue resume {session}")
    elif result.note:
        complain(result.note)
    elif result.error:
        complain(f"Session {session} is {result.status}. {result.error}")


async def _until_rest(session: Session[Any], action: Action, live: bool) -> Result[Any]:
    """Run an action until the session is at rest.

    Ctrl-C cancels the turn, and SIGTERM suspends it. A second signal ends the process.
    """
    loop = asyncio.get_running_loop()
    stopping = list[asyncio.Task[None]]()

    async def stop(number: int) -> None:
        loop.remove_signal_handler(number)
        signal.signal(number, signal.SIG_DFL)
        with suppress(UnknownSession):
            await (session.cancel() if number == signal.SIGINT else session.suspend())

    def on_signal(number: int) -> None:
        stopping.append(loop.create_task(stop(number)))

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal, number)
    try:
        return await (_watch(session, action) if live else action(session))
    finally:
        await asyncio.gather(*stopping)


async def _watch(session: Session[Any], action: Action) -> Result[Any]:
    from retinue.cli.live import LiveView

    try:
        view = LiveView(await recent_events(session.store.reader(session.id), 1))
    except UnknownSession:
        view = LiveView([])

    async def redraw() -> None:
        while True:
            view.refresh()
            await asyncio.sleep(0.1)

    if session.cluster or session.model.provider != "local":  # That one prints its own progress.
        view.start()
    work = asyncio.ensure_future(action(session))
    drawing = asyncio.create_task(redraw())
    try:
        async for event in session.stream(work):
            view.apply(event)
    finally:
        drawing.cancel()
        view.stop()
    view.print_tree()
    return work.result()


def _choose(request: Request) -> Action | None:
    """Ask at the terminal. None leaves the request for later."""
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # What was typed ahead answers nothing.
    complain(describe(request))
    talk = dialogue(request)
    try:
        question = next(talk)
        while True:
            question = talk.send(ask(question))
    except StopIteration as ended:
        return cast(Action | None, ended.value)
