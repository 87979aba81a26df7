"""aio-pika's RPC pattern, and its Master pattern for messages that want no reply."""

import asyncio
import logging
from typing import Any

import aio_pika
from aio_pika.exceptions import MessageProcessError
from aio_pika.patterns import RPC, Master

import calls

options = calls.parser().parse_args()
# Nobody reads the queue of `expired`, and that of `missing` does not exist.
QUEUES = {"oneway": "aio.jobs", "expired": "aio.unread", "missing": "aio.missing"}
late_work_done = asyncio.Semaphore(0)


def queue_of(kind: str) -> str:
    return f"{options.prefix}{QUEUES.get(kind, 'aio.quote')}"


async def respond(*, kind: str) -> int:
    if kind == "error":
        raise calls.NoSuchAccount("account 7")
    if kind == "drop":
        await asyncio.Event().wait()
    if kind == "late":
        await asyncio.sleep(calls.LATE)
        late_work_done.release()
    return 42


async def never_called() -> None:
    pass


class Caller(RPC):
    """Remembers the id of its last call, which RPC keeps to itself."""

    last_id: str | None = None

    def create_future(self) -> tuple[asyncio.Future[Any], str]:
        future, correlation_id = super().create_future()
        self.last_id = correlation_id
        return future, correlation_id


async def main() -> None:
    url = calls.rabbitmq_url("amqp", options)
    serving, calling = await aio_pika.connect_robust(url), await aio_pika.connect_robust(url)
    responder = await RPC.create(await serving.channel())
    await responder.register(queue_of("answer"), respond, auto_delete=True)
    await responder.register(queue_of("expired"), never_called, durable=True)
    await responder.unregister(never_called)
    await Master(await serving.channel()).create_worker(queue_of("oneway"), respond, auto_delete=True)
    caller, master = await Caller.create(await calling.channel()), Master(await calling.channel())

    async def call(kind: str) -> None:
        queue = queue_of(kind)
        seen, caller.last_id = calls.Call(kind, queue, queue), None
        try:
            if kind == "oneway":
                await master.create_task(queue, {"kind": kind})
                seen.fate = "oneway"
            elif kind in ("expired", "missing"):
                await caller.call(queue, expiration=calls.TIMEOUT)
            else:
                await asyncio.wait_for(caller.call(queue, {"kind": kind}), calls.TIMEOUT)
        except TimeoutError:
            seen.fate = "drop" if kind in ("drop", "expired") else "late"
        except MessageProcessError:
            seen.fate = "drop"
        except calls.NoSuchAccount as failure:
            seen.fate, seen.error_type = "error", type(failure).__name__
        seen.correlation_id = caller.last_id
        seen.report()
        if kind == "late":
            await late_work_done.acquire()

    await calls.run_async(call, (*calls.PLAN, "expired", "missing"))


# It would log the late reply as an unknown message.
logging.getLogger("aio_pika").setLevel(logging.ERROR)
asyncio.run(main())
