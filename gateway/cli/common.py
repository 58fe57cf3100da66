"""What the subcommands share: loading a plan, listening, and failing with a plain message."""

import asyncio
import socket
import sys
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, TypeVar

import typer
from pydantic import TypeAdapter, ValidationError

from gateway.core.clock import new_event_loop
from gateway.plan.loading.load import Loaded
from gateway.plan.problems import PlanError
from gateway.plan.schema.values import Url
from gateway.server.hosting import CannotListen, allow_many_sockets, listen

T = TypeVar("T")

_MAX_PROBLEMS_SHOWN = 30


def say(message: object) -> None:
    """Print to standard error, since standard output may be the waterfall log."""
    print(message, file=sys.stderr, flush=True)


def fail(message: object) -> NoReturn:
    say(message)
    raise typer.Exit(2)


def load_or_fail(load: Callable[[], Loaded]) -> Loaded:
    try:
        return load()
    except PlanError as error:
        shown, hidden = error.problems[:_MAX_PROBLEMS_SHOWN], len(error.problems) - _MAX_PROBLEMS_SHOWN
        fail("\n".join([*map(str, shown), *([f"... and {hidden} more."] if hidden > 0 else [])]))


def url_or_fail(text: str) -> str:
    try:
        return TypeAdapter(Url).validate_python(text)
    except ValidationError as error:
        fail(f"An address {error.errors()[0].get('ctx', {}).get('error', 'is not an HTTP URL.')}")


def listen_or_fail(host: str, port: int, option: str) -> socket.socket:
    try:
        return listen(host, port)
    except CannotListen as error:
        fail(f"{error} Choose another with {option}.")


def run_async(main: Coroutine[Any, Any, T]) -> T:
    allow_many_sockets()
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        return runner.run(main)
