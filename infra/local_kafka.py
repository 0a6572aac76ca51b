"""One node of Apache Kafka in KRaft mode, on loopback, for machines without Docker.

Maven resolves the release once, with the user's own mirrors and proxies, into the user's cache folder.
"""

import base64
import json
import logging
import os
import re
import shutil
import socket
import subprocess
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Final, NoReturn

from infra.files import private_folder, try_lock
from schemas.errors import CustomsError

logger = logging.getLogger(__name__)

KAFKA_VERSION: Final = "4.1.2"
JAVA_VERSION: Final = 17
HOST: Final = "127.0.0.1"

_ARTIFACTS: Final = (
    ("org.apache.kafka", "kafka_2.13", KAFKA_VERSION),
    ("org.slf4j", "slf4j-simple", "1.7.36"),  # without a binding, the broker cannot say why it stopped
)
_JAVA_OPTIONS: Final = ("-Xmx1g", "-XX:+UseSerialGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn")
_PACKAGES: Final = {
    "java": (f"Java {JAVA_VERSION} or later", "default-jre-headless", "openjdk"),
    "mvn": ("Maven, to fetch Kafka", "maven", "maven"),
}


def _program(name: str) -> str:
    home = os.environ.get("JAVA_HOME")
    if found := (home and shutil.which(name, path=Path(home, "bin"))) or shutil.which(name):
        return found
    raise _missing(name)


def _missing(name: str) -> CustomsError:
    what, debian, brew = _PACKAGES[name]
    return CustomsError(f"this command needs {what}: `apt install {debian}` or `brew install {brew}`")


def _java() -> str:
    java = _program("java")
    banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    if not (version := re.search(r'version "(\d+)', banner)) or int(version[1]) < JAVA_VERSION:
        raise _missing("java")
    return java


def libraries() -> Path:
    """The folder of Kafka's jars, which appears complete or not at all."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "customs"
    jars = cache / f"kafka-{KAFKA_VERSION}"
    if jars.is_dir():
        return jars
    maven = _program("mvn")
    logger.info("fetching Apache Kafka %s into %s", KAFKA_VERSION, jars)
    coordinates = "<groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>".format
    dependencies = "".join(f"<dependency>{coordinates(*artifact)}</dependency>" for artifact in _ARTIFACTS)
    with tempfile.TemporaryDirectory(dir=private_folder(cache)) as scratch:
        Path(scratch, "pom.xml").write_text(
            f"<project><modelVersion>4.0.0</modelVersion>{coordinates('customs', 'kafka', 1)}"
            f"<dependencies>{dependencies}</dependencies></project>"
        )
        goal = [maven, "--batch-mode", "--quiet", "dependency:copy-dependencies", "-DoutputDirectory=jars"]
        _run(goal, "Maven could not fetch Kafka", cwd=scratch)
        try:
            Path(scratch, "jars").rename(jars)
        except OSError:
            if not jars.is_dir():  # else another process was quicker
                raise
    return jars


def _run(command: list[str], failure: str, cwd: str | None = None) -> None:
    done = subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise CustomsError("\n".join([f"{failure}:", *done.stdout.strip().splitlines()[:6]]))


def _bindable(port: int) -> int:
    try:
        with socket.create_server((HOST, port)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise CustomsError(f"cannot listen on {HOST}:{port}: {os.strerror(error.errno or 0)}") from None


def _properties(port: int, folder: Path, extra: Mapping[str, str]) -> str:
    controller = f"{HOST}:{_bindable(0)}"
    properties: dict[str, object] = {
        "process.roles": "broker,controller",
        "node.id": 1,
        "controller.quorum.voters": f"1@{controller}",
        "controller.listener.names": "CONTROLLER",
        "listeners": f"PLAINTEXT://{HOST}:{port}",
        "log.dirs": folder / "logs",
        # There is no second replica to survive a power cut, so a write is acknowledged only once on disk.
        "log.flush.interval.messages": 1,
        "auto.create.topics.enable": "false",
        "group.initial.rebalance.delay.ms": 0,
        "offsets.topic.num.partitions": 1,
        "offsets.topic.replication.factor": 1,
        "transaction.state.log.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
        # After kill -9, the node cannot register again until its old session has expired.
        "broker.heartbeat.interval.ms": 500,
        "broker.session.timeout.ms": 4000,
        **extra,
    }
    properties["listeners"] = f"{properties['listeners']},CONTROLLER://{controller}"
    # Java reads the file as Latin-1, with the same escapes as JSON.
    return "".join(f"{name}={json.dumps(str(value))[1:-1]}\n" for name, value in properties.items())


def run(port: int, folder: Path, extra: Mapping[str, str]) -> NoReturn:
    """This process becomes the broker, so every signal reaches it and none can leave it behind."""
    java, folder = _java(), folder.absolute()
    _bindable(port)
    try:
        if not (lock := try_lock(folder / "lock")):
            raise CustomsError(f"another Kafka is using {folder}")
        launch = [java, *_JAVA_OPTIONS, "-cp", str(libraries() / "*")]
        settings = folder / "server.properties"
        settings.touch(0o600)
        settings.write_text(_properties(port, folder, extra))
    except OSError as error:
        raise CustomsError(f"{error.filename or folder}: {error.strerror}") from None
    if not (folder / "logs" / "meta.properties").exists():
        cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        tool = ["-XX:TieredStopAtLevel=1", "kafka.tools.StorageTool", "format", f"--cluster-id={cluster}"]
        _run([*launch, *tool, "-c", str(settings)], f"Kafka could not format {folder}")
    logger.info("starting Apache Kafka %s on %s:%d", KAFKA_VERSION, HOST, port)
    os.set_inheritable(lock.fileno(), True)
    os.execv(java, [*launch, "kafka.Kafka", str(settings)])
