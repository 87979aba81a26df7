"""What the Python programs share: their options, their plan and the lines that they print."""

import argparse
import asyncio
import json
import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NoReturn

Fate = Literal["answer", "error", "drop", "late", "oneway"]

HOST = "127.0.0.1"
# How long a caller waits, and how long a late responder takes, in seconds.
TIMEOUT = 5
LATE = 7
# It only ends a program that hangs.
PATIENCE = 120
# The one-way messages precede a long wait, so that by the end an agent has seen and counted them.
PLAN = ("answer", "answer", "error", "oneway", "drop", "answer", "error", "oneway", "late", "answer")


class NoSuchAccount(Exception):
    """What a responder that fails raises."""


@dataclass
class Call:
    """One call as its caller saw it. `kind` is what the responder was asked to do."""

    kind: str
    queue: str
    operation: str | None = None
    correlation_id: str | None = None
    fate: Fate = "answer"
    error_type: str | None = None
    began: float = field(default_factory=time.monotonic)

    def timed_out(self) -> None:
        """A caller cannot tell a late reply from none, but the plan can."""
        self.fate = "drop" if self.kind in ("drop", "error", "lost") else "late"

    def report(self) -> None:
        line = {
            "kind": self.kind,
            "queue": self.queue,
            "correlationId": self.correlation_id,
            "fate": self.fate,
            "operation": self.operation,
            "errorType": self.error_type,
            "ms": round((time.monotonic() - self.began) * 1000),
        }
        print(json.dumps(line), flush=True)


def parser() -> argparse.ArgumentParser:
    options = argparse.ArgumentParser()
    options.add_argument("port", type=int)
    options.add_argument("--prefix", default="")
    options.add_argument("--vhost", default="/")
    return options


def rabbitmq_url(scheme: str, options: argparse.Namespace) -> str:
    vhost = options.vhost.replace("/", "%2F")
    return f"{scheme}://guest:guest@{HOST}:{options.port}/{vhost}"


def kinds(plan: Sequence[str], read_line: Callable[[], str] = sys.stdin.readline) -> Iterator[str]:
    """Yields each call to make, when standard input asks for it."""
    print("ready", flush=True)
    while (line := read_line()).strip() == "probe":
        yield "answer"
    if line:
        yield from plan
        print("done", flush=True)
        while read_line():
            pass


def leave() -> NoReturn:
    """Some responders never return, and an orderly exit would wait for them."""
    os._exit(0)


def run(call: Callable[[str], None], plan: Sequence[str] = PLAN) -> NoReturn:
    for kind in kinds(plan):
        call(kind)
    leave()


async def run_async(call: Callable[[str], Awaitable[None]], plan: Sequence[str] = PLAN) -> NoReturn:
    asked = kinds(plan)
    while kind := await asyncio.to_thread(next, asked, ""):
        await call(kind)
    leave()
