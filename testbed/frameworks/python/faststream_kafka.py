"""FastStream on Kafka, with a reply topic. A handler that raises sends no reply."""

import asyncio
import uuid
from collections import defaultdict

from faststream.kafka import KafkaBroker, KafkaMessage

import calls

options = calls.parser().parse_args()
topic, reply_topic = f"{options.prefix}fast.quote", f"{options.prefix}fast.replies"
responder, caller = (KafkaBroker(f"{calls.HOST}:{options.port}", logger=None) for _ in range(2))
replied: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)


# From the earliest, so that nothing is lost while a subscriber still looks for its partition.
@responder.subscriber(topic, auto_offset_reset="earliest")
async def respond(kind: str, message: KafkaMessage) -> int:
    if kind == "error":
        raise calls.NoSuchAccount("account 7")
    if kind == "drop":
        # A handler that never returned would hold up its partition.
        message.reply_to = ""
    if kind == "late":
        await asyncio.sleep(calls.LATE)
    return 42


@caller.subscriber(reply_topic, auto_offset_reset="earliest")
async def take_reply(message: KafkaMessage) -> None:
    replied[message.correlation_id].set()


async def call(kind: str) -> None:
    correlation_id = str(uuid.uuid4())
    seen = calls.Call(kind, topic, topic, correlation_id)
    try:
        if kind == "oneway":
            await caller.publish(kind, topic, correlation_id=correlation_id)
            seen.fate = "oneway"
        else:
            await caller.publish(kind, topic, correlation_id=correlation_id, reply_to=reply_topic)
            await asyncio.wait_for(replied[correlation_id].wait(), calls.TIMEOUT)
    except TimeoutError:
        seen.timed_out()
    seen.report()
    if seen.fate == "late":
        await replied[correlation_id].wait()


async def main() -> None:
    await responder.start()
    await caller.start()
    await calls.run_async(call)


asyncio.run(main())
