"""Qpid Proton's SyncRequestResponse on its tutorial's address. AMQP has no way to say that a call failed."""

import contextlib
import select
import sys
import threading
import time

from proton import Event, Message, Timeout
from proton.handlers import MessagingHandler
from proton.reactor import Container
from proton.utils import BlockingConnection, SyncRequestResponse

import calls

# A late reply uses up the caller's only credit, and it gets no reply after that.
PLAN = (*(kind for kind in calls.PLAN if kind != "late"), "late")

options = calls.parser().parse_args()
url, address = f"amqp://admin:admin@{calls.HOST}:{options.port}", f"{options.prefix}examples"
attached, late_work_done = threading.Event(), threading.Semaphore(0)


class Responder(MessagingHandler):
    def on_start(self, event: Event) -> None:
        connection = event.container.connect(url)
        self.relay = event.container.create_sender(connection, None)
        event.container.create_receiver(connection, address)

    def on_link_opened(self, event: Event) -> None:
        if event.link.is_receiver:
            attached.set()

    def on_message(self, event: Event) -> None:
        request = event.message
        if request.body in ("drop", "oneway"):
            return
        if request.body == "late":
            time.sleep(calls.LATE)
            late_work_done.release()
        body = "no such account" if request.body == "error" else "42"
        self.relay.send(Message(body=body, address=request.reply_to, correlation_id=request.correlation_id))


def call(kind: str) -> None:
    seen, request = calls.Call(kind, address), Message(body=kind)
    try:
        if kind == "oneway":
            caller.sender.send(request)
            seen.fate = "oneway"
        else:
            caller.call(request)
    except Timeout:
        seen.timed_out()
    seen.correlation_id = request.correlation_id
    seen.report()
    if kind == "late":
        late_work_done.acquire()


def read_line() -> str:
    """A blocking connection sends its heartbeats only while it waits."""
    while not select.select([sys.stdin], [], [], 0)[0]:
        with contextlib.suppress(Timeout):
            caller.connection.wait(lambda: False, timeout=0.1)
    return lines.readline().decode()


threading.Thread(target=Container(Responder()).run, daemon=True).start()
if not attached.wait(calls.PATIENCE):
    sys.exit(f"no link to {address}")
caller = SyncRequestResponse(BlockingConnection(url, timeout=calls.TIMEOUT), address)
# Unbuffered, or select would not see a line that has been read ahead.
with open(sys.stdin.fileno(), "rb", buffering=0) as lines:
    for asked in calls.kinds(PLAN, read_line):
        call(asked)
    calls.leave()
