"""MQTT 5's request and response, with paho. MQTT has no way to say that a call failed."""

import threading
import time
import uuid
from collections.abc import Callable

from paho.mqtt.client import CallbackAPIVersion, Client, MQTTMessage, MQTTv5
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

import calls

options = calls.parser().parse_args()
# Artemis turns the slashes of a topic into the dots of an address.
prefix = options.prefix.replace(".", "/")
topic, response_topic = f"{prefix}service/math/add", f"{prefix}replies/math/shop"
replied: dict[bytes, threading.Event] = {}


def subscribe(name: str, to: str, take: Callable[[Client, MQTTMessage], None]) -> Client:
    client = Client(CallbackAPIVersion.VERSION2, f"{options.prefix}{name}", protocol=MQTTv5)
    subscribed = threading.Event()
    client.username_pw_set("admin", "admin")
    client.on_connect = lambda *_: client.subscribe(to, qos=1)
    client.on_subscribe = lambda *_: subscribed.set()
    client.on_message = lambda _client, _data, message: take(client, message)
    client.connect(calls.HOST, options.port)
    client.loop_start()
    if not subscribed.wait(calls.PATIENCE):
        raise TimeoutError(f"no subscription to {to}")
    return client


def respond(client: Client, request: MQTTMessage) -> None:
    kind = request.payload.decode()
    if kind in ("drop", "oneway"):
        return
    if kind == "late":
        time.sleep(calls.LATE)
    properties = Properties(PacketTypes.PUBLISH)
    properties.CorrelationData = request.properties.CorrelationData
    body = "no such account" if kind == "error" else "42"
    client.publish(request.properties.ResponseTopic, body, qos=1, properties=properties)


def call(kind: str) -> None:
    address = topic.replace("/", ".")
    seen = calls.Call(kind, address, address)
    if kind == "oneway":
        caller.publish(topic, kind, qos=1).wait_for_publish()
        seen.fate = "oneway"
        seen.report()
        return
    seen.correlation_id = str(uuid.uuid4())
    properties = Properties(PacketTypes.PUBLISH)
    properties.ResponseTopic, properties.CorrelationData = response_topic, seen.correlation_id.encode()
    reply = replied[properties.CorrelationData] = threading.Event()
    caller.publish(topic, kind, qos=1, properties=properties)
    if not reply.wait(calls.TIMEOUT):
        seen.timed_out()
    seen.report()
    if seen.fate == "late":
        reply.wait()


responder = subscribe("math", topic, respond)
caller = subscribe("shop", response_topic, lambda _, reply: replied[reply.properties.CorrelationData].set())
calls.run(call)
