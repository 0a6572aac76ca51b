"""The compose stack, run by Docker or as local processes. The tests cannot tell which."""

import contextlib
import copy
import functools
import graphlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from hashlib import sha256
from pathlib import Path
from xml.etree import ElementTree

from infra import local_kafka
from tests.infra.deploy.image import ROOT, Image, confined, moved
from tests.support import clickhouse
from tests.support.postgres import Postgres
from tests.support.programs import eventually, free_port, need, running

COMPOSE = ("--file", ROOT / "infra/deploy/compose.yaml", "--profile", "demo")
# What each of the Kafka image's scripts starts.
_KAFKA_SCRIPTS = {
    "kafka-storage.sh": "kafka.tools.StorageTool",
    "kafka-server-start.sh": "kafka.Kafka",
    "kafka-acls.sh": "org.apache.kafka.tools.AclCommand",
}
_EMPTY_PROJECT = """<project><modelVersion>4.0.0</modelVersion>
<groupId>customs</groupId><artifactId>tools</artifactId><version>1</version></project>"""


def output(command, code=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == code, f"{command}: exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@functools.cache
def model():
    """The compose file, as `docker compose config` resolves it."""
    need("docker-compose")
    return json.loads(output(["docker-compose", *COMPOSE, "config", "--format", "json"]))


class Docker(contextlib.ExitStack):
    def _compose(self, *arguments, **options):
        return output(
            ["docker", "compose", "--project-name", "customs-test", *COMPOSE, *arguments], **options
        )

    def up(self):
        self.callback(self._compose, "down", "--volumes")
        self.callback(lambda: print(self._compose("logs", "--tail", 200)))
        self._compose("up", "--wait")

    def run(self, service, *arguments, code=0):
        return self._compose("run", "--rm", "--no-deps", "-T", service, *arguments, code=code)

    def exec(self, service, *command, code=0):
        return self._compose("exec", "-T", service, *command, code=code)

    def logs(self, service):
        return self._compose("logs", "--no-log-prefix", service)

    def published(self, service):
        (port,) = json.loads(self._compose("config", "--format", "json"))["services"][service]["ports"]
        return f"{port['host_ip']}:{port['published']}"

    def clickhouse_for(self, account):
        return contextlib.nullcontext()


class Local(contextlib.ExitStack):
    """Runs each service's own command, environment, mounted files and health check, in the file's order.

    Volumes become folders and every address a free port. A read-only service runs as its image's user, and
    sees only its own mounts. The Kafka image becomes the same release's jars, and the PostgreSQL image this
    machine's PostgreSQL.
    The ClickHouse image becomes the HTTP front on chDB, which applies the grants of one account at a time.
    """

    def __init__(self, folder, image):
        super().__init__()
        self.folder, self.services = folder, model()["services"]
        self._ports = defaultdict(free_port)
        self._images = {"mcp-customs": image, "apache/kafka": self._kafka_image()}
        self._images["clickhouse/clickhouse-server"] = Image({}, {"PATH": os.environ["PATH"]})
        self._images["postgres"] = self._images["clickhouse/clickhouse-server"]
        self._clickhouse = self.enter_context(contextlib.ExitStack())

    def _kafka_image(self):
        need("java", "mvn", "wget")
        scripts, tools = (
            self.folder / "kafka-bin",
            f"org.apache.kafka:kafka-tools:{local_kafka.KAFKA_VERSION}",
        )
        scripts.mkdir()
        (scripts / "pom.xml").write_text(_EMPTY_PROJECT)
        output(["mvn", "-B", "dependency:copy", f"-Dartifact={tools}", "-DoutputDirectory=."], cwd=scripts)
        java = f'java -Xmx512m -XX:TieredStopAtLevel=1 -cp "{local_kafka.libraries()}/*:{scripts}/*"'
        for name, main in _KAFKA_SCRIPTS.items():
            (scripts / name).write_text(f'#!/bin/sh\nexec {java} {main} "$@"\n')
            (scripts / name).chmod(0o755)
        return Image({"/opt/kafka/bin": scripts}, {"PATH": os.environ["PATH"]})

    def _image(self, name):
        return self._images[self.services[name]["image"].partition(":")[0]]

    def paths(self, name):
        """Where each path in the service's container is on this machine."""
        mounts = {
            mount["target"]: self.folder / "volumes" / mount["source"]
            if mount["type"] == "volume"
            else self.folder / name / mount["target"].lstrip("/")
            for mount in self.services[name]["volumes"]
        }
        # The image's own files have been built at their places here already.
        built = {
            str(path): mounts[inside] for inside, path in self._image(name).paths.items() if inside in mounts
        }
        return self._image(name).paths | mounts | built

    def _localize(self, name, text):
        own = self.services[name].get("network_mode", name).removeprefix("service:")

        def address(match):
            return (
                f"127.0.0.1{match[2]}{self._ports[match[1] if match[1] in self.services else own, match[3]]}"
            )

        hosts = "|".join([r"0\.0\.0\.0", r"127\.0\.0\.1", *self.services])
        text = re.sub(rf"\b({hosts})([:/])(\d{{4}})\b", address, text)
        return text if self.services[name].get("read_only") else moved(text, self.paths(name))

    def _confined(self, name, command):
        service, image, paths = self.services[name], self._image(name), self.paths(name)
        # Only the program stays where it was built, since a virtual environment cannot be moved.
        program = paths["/opt/customs"]
        inside = {str(path): target for target, path in image.paths.items() if path != program}
        read_only = {path: path for path in (program, program.parents[1] / "bin")}
        writable = dict.fromkeys(service["tmpfs"], self.folder / name / "tmpfs")
        (self.folder / name / "tmpfs").mkdir(exist_ok=True)
        for mount in service["volumes"]:
            (read_only if mount.get("read_only") else writable)[mount["target"]] = paths[mount["target"]]
        words = [self._localize(name, str(word)) for word in command]
        workdir = moved(image.workdir, inside)
        env = {variable: moved(value, inside) for variable, value in image.env.items()}
        command = confined(words, user=image.user, workdir=workdir, read_only=read_only, writable=writable)
        return command, {"env": env | service.get("environment", {})}

    def _process(self, name, command):
        if self.services[name].get("read_only"):
            return self._confined(name, command)
        image = self._image(name)
        env = image.env | self.services[name].get("environment", {})
        options = {"env": env, "cwd": moved(image.workdir, self.paths(name))}
        return [self._localize(name, str(word)) for word in command], options

    def _mount(self, name):
        for mount in self.services[name]["volumes"]:
            target = self.paths(name)[mount["target"]]
            if Path(mount["source"]).is_file():  # ClickHouse's server settings, which test_files.py runs
                continue
            target.mkdir(parents=True, exist_ok=True)
            if mount["type"] == "bind":
                shutil.copytree(mount["source"], target, dirs_exist_ok=True)
                for file in target.iterdir():
                    file.write_text(self._localize(name, file.read_text()))

    def up(self):
        needs = {name: service.get("depends_on", {}) for name, service in self.services.items()}
        processes = {}
        for name in graphlib.TopologicalSorter(needs).static_order():
            for other, dependency in needs[name].items():
                if dependency["condition"] == "service_healthy":
                    self._await_health(other)
                else:
                    assert processes[other].wait() == 0, self.logs(other)
            self._mount(name)
            service = self.services[name]
            if name == "clickhouse":
                self._serve_clickhouse("writer")
                continue
            if name == "postgres":
                password = Path(self._localize(name, service["environment"]["POSTGRES_PASSWORD_FILE"]))
                server = Postgres(self._ports[name, "5432"], password.read_text())
                self.enter_context(server.running()).new_database(service["environment"]["POSTGRES_USER"])
                continue
            command, options = self._process(name, service.get("entrypoint") or service["command"])
            processes[name] = self.enter_context(running(command, self.folder / f"{name}.log", **options))
        for name in filter(lambda name: "healthcheck" in self.services[name], self.services):
            self._await_health(name)

    def _await_health(self, name):
        _, *test = self.services[name]["healthcheck"]["test"]
        command, options = self._process(name, test)
        try:
            eventually(lambda: subprocess.run(command, capture_output=True, **options).returncode == 0, 90)
        except AssertionError:
            raise AssertionError(f"{name} did not become healthy:\n{self.logs(name)[-4000:]}") from None

    def _serve_clickhouse(self, account):
        """The engine runs every query as `default`, so that user gets the account's profile and grants."""
        paths, password = self.paths("clickhouse"), self.run("secrets", f"clickhouse-{account}").strip()
        accounts = ElementTree.parse(paths["/etc/clickhouse-server/users.d"] / "accounts.xml")
        users = accounts.find("users")
        user = copy.deepcopy(users.find(account))
        digest = user.find("password_sha256_hex")
        assert digest.text == sha256(password.encode()).hexdigest()
        user.tag, digest.tag, digest.text = "default", "password", ""
        users.remove(users.find("default[@remove]"))
        users.append(user)
        ElementTree.SubElement(accounts.find("profiles"), "default")
        accounts.write(self.folder / "users.xml")
        config = self.folder / "clickhouse.xml"
        config.write_text(f"<clickhouse><users_config>{self.folder}/users.xml</users_config></clickhouse>")
        port = self._ports["clickhouse", "8123"]
        command = [sys.executable, "-m", clickhouse.__name__, "--port", port]
        command += ["--data-dir", f"{paths['/var/lib/clickhouse']}?config-file={config}"]
        command += ["--credentials", f"{account}:{password}"]
        self._clickhouse.close()
        self._clickhouse.enter_context(running(command, self.folder / "clickhouse.log", port=port, cwd=ROOT))

    @contextlib.contextmanager
    def clickhouse_for(self, account):
        self._serve_clickhouse(account)
        try:
            yield
        finally:
            self._serve_clickhouse("writer")

    def run(self, service, *arguments, code=0):
        return self.exec(service, *self.services[service]["entrypoint"], *arguments, code=code)

    def exec(self, service, *command, code=0):
        command, options = self._process(service, command)
        return output(command, code, **options)

    def logs(self, service):
        return (self.folder / f"{service}.log").read_text()

    def published(self, service):
        (port,) = self.services[service]["ports"]
        return f"127.0.0.1:{self._ports[service, str(port['target'])]}"
