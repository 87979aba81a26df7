// NestJS microservices on RabbitMQ or Kafka: a controller, and a ClientProxy that calls it.
require('reflect-metadata');
const { createInterface } = require('node:readline');
const { parseArgs } = require('node:util');
const { Controller, Module } = require('@nestjs/common');
const { NestFactory } = require('@nestjs/core');
const { ClientProxyFactory, EventPattern, MessagePattern, Transport } = require('@nestjs/microservices');
const { Kafka, logLevel } = require('kafkajs');
const { NEVER, TimeoutError, concat, lastValueFrom, map, of, timeout, timer } = require('rxjs');

const TIMEOUT = 5000;
const LATE = 7000;
// On Kafka a handler that never ends holds up all that follows it, so the drop is last.
const PLAN = ['answer', 'answer', 'error', 'oneway', 'stream', 'broken', 'late', 'error', 'oneway', 'answer', 'drop'];

const {
  positionals: [broker, port],
  values: { prefix, vhost },
} = parseArgs({
  allowPositionals: true,
  options: { prefix: { type: 'string', default: '' }, vhost: { type: 'string', default: '/' } },
});
const onKafka = broker === 'kafka';
const queue = `${prefix}cats_queue`;
const kafkaClient = { brokers: [`127.0.0.1:${port}`], logLevel: logLevel.NOTHING };
const transport = onKafka
  ? { transport: Transport.KAFKA, options: { client: kafkaClient, consumer: { groupId: `${prefix}cats` } } }
  : {
      transport: Transport.RMQ,
      options: { urls: [`amqp://guest:guest@127.0.0.1:${port}/${encodeURIComponent(vhost)}`], queue },
    };

let endLateWork;
const lateWorkDone = new Promise((resolve) => {
  endLateWork = resolve;
});

function fail() {
  throw new Error('no such account');
}

const handlers = {
  answer: () => 42,
  error: fail,
  oneway: () => {},
  drop: () => NEVER,
  late: () => lastValueFrom(timer(LATE)).then(endLateWork).then(handlers.answer),
  stream: () => concat(of(1), timer(500), timer(500)),
  broken: () => concat(of(1), timer(500), timer(500).pipe(map(fail))),
};

// On Kafka a pattern is a topic, and all calls share one.
function patternOf(kind) {
  return onKafka ? `${prefix}cats.${kind === 'oneway' ? 'events' : 'calls'}` : `cats.${kind}`;
}

// Plain JavaScript has no syntax for decorators.
function application() {
  class Cats {}
  for (const pattern of new Set(PLAN.map(patternOf))) {
    const method = { value: ({ kind }) => handlers[kind]() };
    const decorator = pattern === patternOf('oneway') ? EventPattern : MessagePattern;
    decorator(pattern)(Cats.prototype, pattern, method);
    Object.defineProperty(Cats.prototype, pattern, method);
  }
  Controller()(Cats);
  class Application {}
  Module({ controllers: [Cats] })(Application);
  return Application;
}

async function createTopics() {
  const admin = new Kafka(kafkaClient).admin();
  const topics = [patternOf('answer'), `${patternOf('answer')}.reply`, patternOf('oneway')];
  await admin.createTopics({ topics: topics.map((topic) => ({ topic })), waitForLeaders: false });
  await admin.disconnect();
}

async function connect() {
  const client = ClientProxyFactory.create(transport);
  if (onKafka) client.subscribeToResponseOf(patternOf('answer'));
  await client.connect();
  rememberIds(client);
  return client;
}

// The client keeps a call's id to itself, as the key under which it waits for the reply.
function rememberIds(client) {
  if (onKafka) {
    client.routingMap.set = (id, callback) => {
      client.lastId = id;
      return Map.prototype.set.call(client.routingMap, id, callback);
    };
  } else {
    client.responseEmitter.on('newListener', (id) => {
      client.lastId = id;
    });
  }
}

async function call(client, kind) {
  const [pattern, began] = [patternOf(kind), Date.now()];
  let fate = kind === 'oneway' ? 'oneway' : 'answer';
  try {
    const replies = kind === 'oneway' ? client.emit(pattern, { kind }) : client.send(pattern, { kind });
    await lastValueFrom(replies.pipe(timeout(TIMEOUT)), { defaultValue: null });
  } catch (failure) {
    if (failure instanceof TimeoutError) fate = kind === 'drop' ? 'drop' : 'late';
    else fate = 'error';
  }
  console.log(
    JSON.stringify({
      kind,
      queue: onKafka ? pattern : queue,
      correlationId: kind === 'oneway' ? null : client.lastId,
      fate,
      operation: pattern,
      // NestJS sends "Internal server error", and neither a class nor a code.
      errorType: null,
      ms: Date.now() - began,
    }),
  );
  if (kind === 'late') await lateWorkDone;
}

async function main() {
  if (onKafka) await createTopics();
  await (await NestFactory.createMicroservice(application(), { ...transport, logger: false })).listen();
  const client = await connect();
  console.log('ready');
  let done = false;
  for await (const line of createInterface({ input: process.stdin })) {
    if (done) continue;
    done = line.trim() !== 'probe';
    for (const kind of done ? PLAN : ['answer']) await call(client, kind);
    if (done) console.log('done');
  }
  // An orderly close would wait for the handler that never ends.
  process.exit(0);
}

main();
