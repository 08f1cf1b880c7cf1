"""A gateway in the test's own loop, with real TLS and the real broker, and agents that speak raw HTTP."""

import asyncio
import json
import ssl
import urllib.request
import uuid
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from aiokafka import TopicPartition

from stocktake.gateway import enrolment
from stocktake.gateway.authority import authority_files, load_authority
from stocktake.gateway.client import GatewayClient
from stocktake.gateway.files import write_files
from stocktake.gateway.intake import Intake
from stocktake.gateway.routes import Gateway
from stocktake.gateway.server import serving
from stocktake.gateway.tls import TlsFiles, issue_gateway_certificate, server_context
from stocktake.inventory.protos import message_class
from stocktake.local.home import free_port
from stocktake.streams.broker import reader
from stocktake.streams.publisher import Publisher
from stocktake.streams.roster import Admission, Roster, publish_admissions
from stocktake.streams.topics import BUNDLES, INVENTORY
from tests.support import wait_until
from tests.support.records import as_protobuf, package, record

PROTOBUF, JSON = "application/x-protobuf", "application/json"
RecordBatch = message_class("seagull.inventory.v1.RecordBatch")


def scan(items=None, **fields):
    """As a Seagull agent sends it: with no agent and no tenant."""
    return record("", "", [package("curl")] if items is None else items, **fields)


def batch(records, media_type=PROTOBUF, **fields):
    fields = {"batch_id": "batch-1", "protocol_version": 1} | fields
    if media_type == JSON:
        return json.dumps(fields | {"records": records}).encode()
    message = RecordBatch(**fields)
    for each in records:
        message.records.add().MergeFromString(as_protobuf(each))
    return message.SerializeToString()


def new_authority(home):
    return load_authority(*authority_files(home, None, None))


@contextmanager
def running_gateway(stack, *options, port=None):
    """The real command, in a process of its own. It is sent SIGTERM after the block."""
    port, status = port or free_port(), free_port()
    process = stack.spawn("gateway", "--listen", f"127.0.0.1:{port}", "--port", status, *options)
    process.port, process.url = port, f"https://127.0.0.1:{port}"
    process.page = lambda name: urllib.request.urlopen(f"http://127.0.0.1:{status}/{name}").read().decode()

    def is_ready():
        assert process.poll() is None, process.log.read_text()
        with suppress(OSError):
            return process.page("readyz")

    wait_until(is_ready, 180)
    yield process
    process.terminate()
    assert process.wait(60) == 0
    assert "Traceback" not in process.log.read_text()


def client_tls(credentials, ca=None):
    tls = ssl.create_default_context(cafile=ca or credentials / "ca.crt")
    tls.load_cert_chain(credentials / "agent.crt", credentials / "agent.key")
    return tls


async def until(predicate, timeout=60):
    async with asyncio.timeout(timeout):
        while not predicate():
            await asyncio.sleep(0.01)


@dataclass
class Answer:
    status: int
    headers: dict
    body: bytes

    @property
    def fields(self):
        if self.headers["Content-Type"] == JSON:
            return json.loads(self.body)
        message = message_class(f"seagull.ingest.v1.{'BatchAck' if self.status == 200 else 'Rejection'}")
        message = message.FromString(self.body)
        return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}

    @property
    def verdict(self):
        return self.status, self.fields.get("code"), self.headers.get("Retry-After")


ACKNOWLEDGED = (200, None, None)


@dataclass
class Agent:
    site: "Site"
    entry: Admission
    credentials: Path

    def __post_init__(self):
        self.id = self.entry.agent_id
        self.tls = client_tls(self.credentials, self.site.files.ca)

    async def request(self, method, route, **options):
        async with self.site.session.request(method, self.site.url + route, ssl=self.tls, **options) as reply:
            return Answer(reply.status, reply.headers, await reply.read())

    async def post(self, body=None, media_type=PROTOBUF, route="/v1/inventory", **headers):
        data = batch([scan()]) if body is None else body
        return await self.request("POST", route, data=data, headers={"Content-Type": media_type} | headers)

    async def begin(self, length, sent=b""):
        """Send the headers and part of a body, and return the connection."""
        stream, writer = await asyncio.open_connection(*self.site.address, ssl=self.tls)
        head = (
            f"POST /v1/inventory HTTP/1.1\r\nHost: x\r\nContent-Type: {PROTOBUF}\r\nContent-Length: {length}"
        )
        writer.write(f"{head}\r\nConnection: close\r\n\r\n".encode() + sent)
        self.site.writers.append(writer)
        return stream, writer

    def client(self, **options):
        return GatewayClient(self.site.url, self.credentials, **options)


class Site:
    def __init__(self, broker, home, tenant):
        self.broker, self.home, self.tenant = broker, home, tenant
        self.authority = new_authority(home)
        own = issue_gateway_certificate(self.authority, [], home)
        self.files = TlsFiles(own, own, home / "ca/ca.crt")
        self.writers = []

    @asynccontextmanager
    async def running(self):
        async with Publisher(self.broker) as publisher, aiohttp.ClientSession() as self.session:
            self.gateway = Gateway(Roster(), publisher, Intake("test-gateway"))
            self.gateway.capacity.patience_seconds = 0.1
            self.following = asyncio.create_task(self.gateway.roster.follow(self.broker))
            checking = asyncio.create_task(self.gateway.intake.run())
            self._start = await self._read(lambda consumer, partitions: consumer.end_offsets(partitions))
            await until(lambda: self.gateway.roster.is_fresh)
            async with serving(self.gateway, server_context(self.files), ("127.0.0.1", 0)) as self.address:
                self.url = f"https://127.0.0.1:{self.address[1]}"
                yield self
                for writer in self.writers:
                    writer.transport.abort()
            self.following.cancel()
            checking.cancel()
            await asyncio.wait([self.following, checking])

    def issue(self, agent_id=None, *, authority=None, previous=None, tenant=None, **rights):
        """Credentials that the roster does not know."""
        agent_id = agent_id or f"agent-{uuid.uuid4().hex[:12]}"
        application = enrolment.Application(agent_id, tenant or self.tenant, **rights)
        entry, files = enrolment.grant(authority or self.authority, application, previous)
        write_files(directory := self.home / uuid.uuid4().hex, files)
        return Agent(self, entry, directory)

    async def enroll(self, agent_id=None, **options):
        agent = self.issue(agent_id, previous=self.gateway.roster.entries.get(agent_id), **options)
        await self.admit(agent.entry)
        return agent

    async def admit(self, entry):
        await publish_admissions(self.broker, [entry])
        await until(lambda: self.gateway.roster.entries.get(entry.agent_id) == entry)

    async def revoke(self, agent):
        await enrolment.revoke(self.broker, [agent.id])
        await until(lambda: not self.gateway.roster.entries[agent.id].may_send)

    async def published(self):
        """Every record and bundle since the gateway started."""

        async def read(consumer, partitions):
            messages = []
            for partition, end in (await consumer.end_offsets(partitions)).items():
                consumer.seek(partition, self._start[partition])
                for _ in range(end - self._start[partition]):
                    messages.append(await consumer.getone(partition))
            return messages

        return await self._read(read)

    async def _read(self, action):
        topics = (INVENTORY, BUNDLES)
        partitions = [TopicPartition(each.name, n) for each in topics for n in range(each.partitions)]
        async with reader(self.broker) as consumer:
            consumer.assign(partitions)
            return await action(consumer, partitions)
