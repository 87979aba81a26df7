"""stomp.py on its tutorial's destination. STOMP has no way to say that a call failed."""

import threading
import time
import uuid
from collections.abc import Callable

import stomp
from stomp.utils import Frame

import calls

options = calls.parser().parse_args()
destination = f"/queue/{options.prefix}test"
reply_to = f"{destination}.replies"
replied: dict[str, threading.Event] = {}


class Subscriber(stomp.ConnectionListener):
    def __init__(self, to: str, take: Callable[[Frame], None]) -> None:
        self.take, self.subscribed = take, threading.Event()
        # Artemis closes a connection that promises no heartbeat after one minute of silence.
        self.connection = stomp.Connection([(calls.HOST, options.port)], heartbeats=(20_000, 0))
        self.connection.set_listener("subscriber", self)
        self.connection.connect("admin", "admin", wait=True)
        self.connection.subscribe(to, id="1", receipt="subscribed")
        if not self.subscribed.wait(calls.PATIENCE):
            raise TimeoutError(f"no subscription to {to}")

    def on_receipt(self, _frame: Frame) -> None:
        self.subscribed.set()

    def on_message(self, frame: Frame) -> None:
        self.take(frame)


def respond(request: Frame) -> None:
    if request.body in ("drop", "oneway"):
        return
    if request.body == "late":
        time.sleep(calls.LATE)
    body = "no such account" if request.body == "error" else "42"
    headers = {"correlation-id": request.headers["correlation-id"]}
    responder.connection.send(request.headers["reply-to"], body, headers=headers)


def call(kind: str) -> None:
    seen = calls.Call(kind, destination)
    if kind == "oneway":
        caller.connection.send(destination, kind)
        seen.fate = "oneway"
        seen.report()
        return
    seen.correlation_id = str(uuid.uuid4())
    reply = replied[seen.correlation_id] = threading.Event()
    caller.connection.send(destination, kind, headers={"reply-to": reply_to, "correlation-id": seen.correlation_id})
    if not reply.wait(calls.TIMEOUT):
        seen.timed_out()
    seen.report()
    if seen.fate == "late":
        reply.wait()


responder = Subscriber(destination, respond)
caller = Subscriber(reply_to, lambda reply: replied[reply.headers["correlation-id"]].set())
calls.run(call)
