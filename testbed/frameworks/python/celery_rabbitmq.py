"""Celery with the rpc:// result backend. Its worker is a second process, as in production."""

import os
import signal
import subprocess
import sys
import threading
import time
from typing import Any

from celery import Celery, Task, exceptions, signals

import calls

LONG = 35
PLAN = (*calls.PLAN, "started", "lost", "retried", "countdown")

parser = calls.parser()
parser.add_argument("--long", action="store_true")
parser.add_argument("--compression", choices=["gzip", "zlib"])
parser.add_argument("--serializer", choices=["json", "pickle"], default="json")
parser.add_argument("--worker-ready-fd", type=int)
options = parser.parse_args()

queue = f"{options.prefix}celery"
app = Celery("billing", broker=calls.rabbitmq_url("amqp", options), backend="rpc://")
app.conf.update(
    task_default_queue=queue,
    task_compression=options.compression,
    # The rpc:// backend of this release warns, and sends its results as they are.
    result_compression=options.compression,
    task_serializer=options.serializer,
    result_serializer=options.serializer,
    accept_content=["json", options.serializer],
)


@app.task(name="billing.answer")
def answer() -> int:
    return 42


@app.task(name="billing.error")
def error() -> None:
    raise calls.NoSuchAccount("account 7")


@app.task(name="billing.drop")
def drop() -> None:
    raise exceptions.Ignore


@app.task(name="billing.late")
def late() -> None:
    time.sleep(calls.LATE)


@app.task(name="billing.long")
def long() -> None:
    time.sleep(LONG)


@app.task(name="billing.oneway", ignore_result=True)
def oneway() -> int:
    return 42


@app.task(name="billing.started", track_started=True)
def started() -> None:
    time.sleep(1)


@app.task(name="billing.lost", track_started=True)
def lost() -> None:
    raise exceptions.Ignore


@app.task(name="billing.retried", bind=True)
def retried(task: Task) -> None:
    if task.request.retries < 2:
        raise task.retry(countdown=0.5)


@app.task(name="billing.countdown")
def countdown() -> int:
    return 42


def call(kind: str) -> None:
    seen = calls.Call(kind, queue, f"billing.{kind}")
    # Longer than the timeout, which must count from when the task is due.
    delay = calls.LATE if kind == "countdown" else None
    result = app.tasks[seen.operation].apply_async(countdown=delay)
    seen.correlation_id = result.id
    try:
        if kind == "oneway":
            seen.fate = "oneway"
        else:
            result.get(timeout=60 if options.long else calls.TIMEOUT + (delay or 0))
    except exceptions.TimeoutError:
        seen.timed_out()
    except calls.NoSuchAccount as failure:
        seen.fate, seen.error_type = "error", type(failure).__name__
    seen.report()
    if seen.fate == "late":
        result.get(timeout=calls.PATIENCE)


def work() -> None:
    def end_with_caller() -> None:
        os.read(0, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    def announce(**_: Any) -> None:
        os.write(options.worker_ready_fd, b"\n")

    threading.Thread(target=end_with_caller, daemon=True).start()
    signals.worker_ready.connect(announce)
    app.worker_main(["--quiet", "worker", "--concurrency=2", "--loglevel=critical"])


def start_worker() -> subprocess.Popen[bytes]:
    ours, theirs = os.pipe()
    worker = subprocess.Popen(
        [sys.executable, *sys.argv, f"--worker-ready-fd={theirs}"],
        stdin=subprocess.PIPE,
        stdout=sys.stderr,
        pass_fds=[theirs],
        # A group of its own, so that it can end its pool with itself.
        start_new_session=True,
        # Celery otherwise refuses to take pickles as root.
        env={**os.environ, "C_FORCE_ROOT": "1"},
    )
    os.close(theirs)
    if not os.read(ours, 1):
        sys.exit("the worker did not start")
    return worker


if options.worker_ready_fd:
    work()
else:
    with start_worker():
        calls.run(call, ("answer", "long") if options.long else PLAN)
