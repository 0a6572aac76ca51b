"""Apache Kafka for tests, started as users start it. Tests share one broker and differ by topic prefix."""

import asyncio
import atexit
import contextlib
import functools
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import jsonschema_rs
import trustme
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)

from infra import local_kafka
from infra.log import kafka_internals  # noqa: F401 (keeps these clients from creating topics)
from schemas.log import Topic
from tests.support.programs import CUSTOMS, free_port, need, running

PASSWORD = "a-password-for-tests"


class Broker:
    """Anonymous callers on `bootstrap` may do anything. On the two secured ports, only `customs` may."""

    def __init__(self, folder):
        need("java", "mvn")
        self.folder = Path(folder)
        self.port, self.sasl_port, self.tls_port = free_port(), free_port(), free_port()
        self.bootstrap = f"127.0.0.1:{self.port}"
        self.ca_file, self.client_file = self.folder / "ca.pem", self.folder / "client.pem"
        self._running = contextlib.ExitStack()
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        client = authority.issue_cert("customs.example.com", common_name="customs")
        client.private_key_and_cert_chain_pem.write_to_path(self.client_file)
        server = authority.issue_cert("127.0.0.1")
        key = load_pem_private_key(server.private_key_pem.bytes(), None)
        pkcs8 = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        (self.folder / "server.pem").write_bytes(pkcs8 + server.cert_chain_pems[0].bytes())

    def _properties(self):
        module = "org.apache.kafka.common.security"
        users = f'user_customs="{PASSWORD}" user_stranger="{PASSWORD}"'
        plain = f"{module}.plain.PlainLoginModule required {users};"
        scram = f"{module}.scram.ScramLoginModule required;"
        ports = {"PLAINTEXT": self.port, "SASL_SSL": self.sasl_port, "SSL": self.tls_port}
        return {
            "listeners": ",".join(f"{name}://127.0.0.1:{port}" for name, port in ports.items()),
            "listener.security.protocol.map": ",".join(
                ["CONTROLLER:PLAINTEXT", *(f"{n}:{n}" for n in ports)]
            ),
            "auto.create.topics.enable": "true",  # as a stock broker has it
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512,OAUTHBEARER",
            # It takes an unsigned JWT, and checks its subject and expiry.
            "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": (
                f'{module}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="kafka";'
            ),
            "listener.name.sasl_ssl.plain.sasl.jaas.config": plain,
            "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": scram,
            "listener.name.ssl.ssl.client.auth": "required",
            "ssl.principal.mapping.rules": "RULE:^.*CN=([a-z]+).*$/$1/",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.folder / "server.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.ca_file,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS;User:customs",
            "group.min.session.timeout.ms": 1000,
        }

    def start(self):
        settings = [f"--set={name}={value}" for name, value in self._properties().items()]
        command = [CUSTOMS, "kafka", "--port", self.port, "--data-dir", self.folder / "data", *settings]
        # Only the quick compiler: the broker shares two cores with everything else, and not for long.
        env = os.environ | {"JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1"}
        started = running(command, self.folder / "kafka.log", port=self.port, seconds=200, env=env)
        self.process = self._running.enter_context(started)
        return self

    def stop(self):
        self.process.kill()
        self._running.close()

    @contextlib.contextmanager
    def killed(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


class ThreeBrokers(contextlib.ExitStack):
    """A cluster whose first node is also its controller."""

    JAVA = ("java", "-Xmx384m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")

    def __init__(self, folder):
        super().__init__()
        need("java", "mvn")
        self.folder, self.processes = Path(folder), {}
        self.ports, self._controller = {node: free_port() for node in (1, 2, 3)}, f"127.0.0.1:{free_port()}"
        self.bootstrap = ",".join(f"127.0.0.1:{port}" for port in self.ports.values())

    def start(self, node):
        listeners = f"PLAINTEXT://127.0.0.1:{self.ports[node]}"
        properties = {
            "node.id": node,
            "process.roles": "broker,controller" if node == 1 else "broker",
            "listeners": f"{listeners},CONTROLLER://{self._controller}" if node == 1 else listeners,
            "controller.quorum.voters": f"1@{self._controller}",
            "controller.listener.names": "CONTROLLER",
            "log.dirs": self.folder / f"logs-{node}",
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "offsets.topic.num.partitions": 2,
            "broker.heartbeat.interval.ms": 500,
            "broker.session.timeout.ms": 4000,
            "log.cleaner.dedupe.buffer.size": 8 << 20,
        }
        path = self.folder / f"{node}.properties"
        path.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
        java = [*self.JAVA, "-cp", local_kafka.libraries() / "*"]
        if not properties["log.dirs"].exists():
            tool = ["kafka.tools.StorageTool", "format", "--cluster-id", "dGhyZWUtYnJva2Vycy0wMA", "-c", path]
            subprocess.run([*java, *tool], check=True, capture_output=True)
        started = running([*java, "kafka.Kafka", path], self.folder / f"{node}.log", port=self.ports[node])
        self.processes[node] = self.enter_context(started)
        self.callback(self.processes[node].kill)

    def kill(self, node):
        self.processes[node].kill()
        self.processes[node].wait()


@functools.cache
def shared_broker():
    """One for each test process. A test that stops it starts it again."""
    folder = tempfile.TemporaryDirectory(prefix="customs-kafka-")
    broker = Broker(folder.name).start()
    atexit.register(lambda: (broker.stop(), folder.cleanup()))
    return broker


def kafka_settings(**more):
    """The `kafka` section of a configuration, with topics of its own."""
    prefix = f"test-{os.urandom(4).hex()}"
    return {
        "bootstrap": shared_broker().bootstrap,
        "prefix": prefix,
        "partitions": 2,
        "session_seconds": 3,
        **more,
    }


async def fetch_messages(settings, topic):
    """Every record in a topic, as a plain consumer gets them."""
    name = f"{settings['prefix']}.{topic}"
    async with AIOKafkaConsumer(
        name, bootstrap_servers=settings["bootstrap"], auto_offset_reset="earliest", fetch_max_wait_ms=20
    ) as consumer:
        records = []
        for partition, end in (await consumer.end_offsets(list(consumer.assignment()))).items():
            while await consumer.position(partition) < end:
                records += (await consumer.getmany(partition, timeout_ms=1000)).get(partition, [])
        return records


def messages(settings, topic):
    return asyncio.run(fetch_messages(settings, topic))


def produce(settings, topic, value, **options):
    """Write as someone other than Customs would."""

    async def send():
        async with AIOKafkaProducer(bootstrap_servers=settings["bootstrap"], acks="all") as producer:
            await producer.send_and_wait(f"{settings['prefix']}.{topic}", value, **options)

    asyncio.run(send())


def administer(settings, action):
    """Gives the result of `await action(admin_client)`."""

    async def act():
        admin = AIOKafkaAdminClient(bootstrap_servers=settings["bootstrap"])
        await admin.start()
        try:
            return await action(admin)
        finally:
            await admin.close()

    return asyncio.run(act())


def published_schema(name, *inside, closed=False):
    """A validator for docs/schemas/<name>.json. A closed one also refuses fields that it does not name."""

    def close(part):
        return part | {"additionalProperties": False} if closed and "required" in part else part

    text = (Path(__file__).parents[2] / f"docs/schemas/{name}.json").read_text()
    return jsonschema_rs.validator_for(
        functools.reduce(dict.get, inside, json.loads(text, object_hook=close))
    )


def check_against_schemas(settings):
    """Every value in every topic. Gives the topics that hold any."""
    names = {Topic.EVENTS: "event", Topic.CONTROL: "control", Topic.CHECKPOINTS: "checkpoint"}
    statement = published_schema("checkpoint", "properties", "statement", "contentSchema", closed=True)
    held = set()
    for topic in Topic:
        schema = published_schema(names.get(topic, "alert"), closed=True)
        for record in messages(settings, topic):
            schema.validate(value := json.loads(record.value))
            if topic is Topic.CHECKPOINTS:
                statement.validate(json.loads(value["statement"]))
            held.add(topic)
    return held
