"""OpenStack's oslo.messaging: call and cast."""

import logging
import threading
import time

import oslo_messaging
from oslo_config import cfg

import calls

options = calls.parser().parse_args()
topic = f"{options.prefix}compute"
late_work_done = threading.Semaphore(0)


class Compute:
    def answer(self, _context: object) -> int:
        return 42

    def error(self, _context: object) -> None:
        raise calls.NoSuchAccount("account 7")

    def drop(self, _context: object) -> None:
        threading.Event().wait()

    def late(self, _context: object) -> None:
        time.sleep(calls.LATE)
        late_work_done.release()

    def oneway(self, _context: object) -> None:
        pass


class LastCall(logging.Handler):
    """The driver gives away a call's id only in its log."""

    id: str | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if str(record.msg).startswith("Expecting reply") and isinstance(record.args, tuple):
            self.id = str(record.args[0])


def transport() -> oslo_messaging.Transport:
    return oslo_messaging.get_rpc_transport(cfg.CONF, calls.rabbitmq_url("rabbit", options))


def call(kind: str) -> None:
    seen, last_call.id = calls.Call(kind, topic, kind), None
    try:
        if kind == "oneway":
            client.cast({}, kind)
            seen.fate = "oneway"
        else:
            client.call({}, kind)
    except oslo_messaging.MessagingTimeout:
        seen.timed_out()
    except oslo_messaging.RemoteError as failure:
        seen.fate, seen.error_type = "error", failure.exc_type
    seen.correlation_id = last_call.id
    seen.report()
    if kind == "late":
        late_work_done.acquire()


last_call = LastCall()
logging.getLogger("oslo_messaging").addHandler(logging.NullHandler())
driver_log = logging.getLogger("oslo_messaging._drivers.amqpdriver")
driver_log.setLevel(logging.DEBUG)
driver_log.addHandler(last_call)

oslo_messaging.get_rpc_server(transport(), oslo_messaging.Target(topic=topic, server="host1"), [Compute()]).start()
client = oslo_messaging.get_rpc_client(transport(), oslo_messaging.Target(topic=topic), timeout=calls.TIMEOUT)
calls.run(call)
