"""FastStream on RabbitMQ. A handler that raises sends no reply."""

import asyncio
import uuid

from faststream.rabbit import RabbitBroker

import calls

options = calls.parser().parse_args()
queue = f"{options.prefix}fast.quote"
url = calls.rabbitmq_url("amqp", options)
responder, caller = RabbitBroker(url, logger=None), RabbitBroker(url, logger=None)
late_work_done = asyncio.Semaphore(0)


@responder.subscriber(queue)
async def respond(kind: str) -> int:
    if kind == "error":
        raise calls.NoSuchAccount("account 7")
    if kind == "drop":
        await asyncio.Event().wait()
    if kind == "late":
        await asyncio.sleep(calls.LATE)
        late_work_done.release()
    return 42


async def call(kind: str) -> None:
    seen = calls.Call(kind, queue, queue, str(uuid.uuid4()))
    try:
        if kind == "oneway":
            await caller.publish(kind, queue, correlation_id=seen.correlation_id)
            seen.fate = "oneway"
        else:
            await caller.request(kind, queue, correlation_id=seen.correlation_id, timeout=calls.TIMEOUT)
    except TimeoutError:
        seen.timed_out()
    seen.report()
    if kind == "late":
        await late_work_done.acquire()


async def main() -> None:
    await responder.start()
    await caller.start()
    await calls.run_async(call)


asyncio.run(main())
