"""nameko: a service, and a standalone proxy that calls it."""

import eventlet

# nameko needs this before anything else imports the socket module.
eventlet.monkey_patch()

import logging
import sys
import threading
import time

from eventlet import tpool
from nameko.containers import ServiceContainer
from nameko.events import event_handler
from nameko.exceptions import RemoteError, RpcTimeout
from nameko.rpc import rpc
from nameko.standalone.events import event_dispatcher
from nameko.standalone.rpc import ServiceRpcProxy

import calls

options = calls.parser().parse_args()
service = f"{options.prefix}accounts"
config = {"AMQP_URI": calls.rabbitmq_url("amqp", options)}
late_work_done = threading.Semaphore(0)


class Accounts:
    name = service

    @rpc
    def answer(self) -> int:
        return 42

    @rpc
    def error(self) -> None:
        raise calls.NoSuchAccount("account 7")

    @rpc
    def drop(self) -> None:
        threading.Event().wait()

    @rpc
    def late(self) -> None:
        time.sleep(calls.LATE)
        late_work_done.release()

    @event_handler("shop", "oneway")
    def oneway(self, _event: object) -> None:
        pass


def call(kind: str) -> None:
    if kind == "oneway":
        event_dispatcher(config)("shop", kind, {})
        calls.Call(kind, f"evt-shop-oneway--{service}.oneway", fate="oneway").report()
        return
    seen = calls.Call(kind, f"rpc-{service}", f"{service}.{kind}")
    reply = getattr(proxy, kind).call_async()
    seen.correlation_id = reply.reply_event.correlation_id
    try:
        reply.result()
    except RpcTimeout:
        seen.timed_out()
    except RemoteError as failure:
        seen.fate, seen.error_type = "error", failure.exc_type
    seen.report()
    if kind == "late":
        late_work_done.acquire()


logging.getLogger("nameko").addHandler(logging.NullHandler())
ServiceContainer(Accounts, config).start()
proxy = ServiceRpcProxy(service, config, timeout=calls.TIMEOUT).start()
# Standard input is not green: reading it on this thread would stop the service.
for asked in calls.kinds(calls.PLAN, lambda: tpool.execute(sys.stdin.readline)):
    call(asked)
calls.leave()
