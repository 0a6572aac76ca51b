"""What receives alerts and audit rows in tests."""

import contextlib
import functools
import json
import os
import shutil
from pathlib import Path

import jsonschema_rs
from aiohttp import web
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

from tests.support.programs import free_port, need, running
from tests.support.third_party import cached, run
from tests.support.upstream import serving

HEC_RECEIVER = "github.com/open-telemetry/opentelemetry-collector-contrib/receiver/splunkhecreceiver@v0.147.0"


@functools.cache
def _validator(version, name):
    schemas = OcsfJsonSchemaEmbedded(get_ocsf_schema(version=version))
    return jsonschema_rs.validator_for(schemas.get_class_schema(class_name=name, profiles=[]))


def check_ocsf(event):
    name = {2004: "detection_finding", 6003: "api_activity"}[event["class_uid"]]
    _validator(event["metadata"]["version"], name).validate(event)


@contextlib.contextmanager
def rsyslog(folder, port):
    """Writes the facility, application, message id and text of each message to `syslog.txt`."""
    need("rsyslogd")
    program = Path(shutil.which("rsyslogd")).resolve()
    modules = next(program.parents[1].glob("lib*/**/rsyslog/imtcp.so")).parent  # it may be merely unpacked
    (folder / "rsyslog.conf").write_text(
        f"""module(load="imtcp")
        input(type="imtcp" address="127.0.0.1" port="{port}")
        template(name="parsed" type="string" string="%syslogfacility% %app-name% %msgid% %msg%\\n")
        action(type="omfile" file="{folder}/syslog.txt" template="parsed")"""
    )
    command = [program, "-n", "-iNONE", f"-M{modules}/", "-f", folder / "rsyslog.conf"]
    env = os.environ | {"LD_LIBRARY_PATH": str(modules.parent)}
    with running(command, folder / "rsyslog.log", port=port, env=env):
        yield


class MockCollector:
    """Splunk's HTTP Event Collector, as its manual describes it."""

    outage = "splunk answered 503"

    def __init__(self, _folder):
        self.events, self.status = [], 200

    @contextlib.contextmanager
    def running(self):
        with serving(self._handle) as self.url:
            yield self

    def fail(self):
        self.status = 503

    def recover(self):
        self.status = 200

    async def _handle(self, request):
        if (request.path, request.headers["Authorization"]) != ("/services/collector/event", "Splunk hec"):
            return web.Response(status=403)
        if self.status == 200:
            self.events += [json.loads(line)["event"] for line in (await request.text()).splitlines()]
        return web.Response(status=self.status)


class OpenTelemetryCollector:
    """The OpenTelemetry Collector's receiver for that protocol. Building it takes two minutes of CPU."""

    outage = "splunk cannot be reached"

    def __init__(self, folder):
        need("go")
        self._folder, self._port = folder, free_port()
        self.url = f"http://127.0.0.1:{self._port}"

    @contextlib.contextmanager
    def running(self):
        with contextlib.ExitStack() as self._exits:
            self.recover()
            yield self

    def fail(self):
        self._process.kill()
        self._exits.close()

    def recover(self):
        source = Path(__file__).with_name("hec_receiver.go").read_text()

        def build(folder):
            (folder / "main.go").write_text(source)
            for step in (["mod", "init", "receiver"], ["get", HEC_RECEIVER], ["build", "-mod=mod"]):
                run("go", *step, cwd=folder)

        program = cached("hec", [HEC_RECEIVER, source], build) / "receiver"
        command = [program, f"127.0.0.1:{self._port}", self._folder / "hec.jsonl"]
        self._process = self._exits.enter_context(running(command, self._folder / "hec.log", port=self._port))

    @property
    def events(self):
        """Also checks what the receiver made of each envelope."""
        received = [json.loads(line) for line in (self._folder / "hec.jsonl").read_text().split("\n")[:-1]]
        for each in received:
            assert round(each["nanoseconds"] / 1e6) == each["event"]["time"]
            assert each["envelope"] == {
                "com.splunk.hec.access_token": "hec",
                "com.splunk.source": "customs",
                "com.splunk.sourcetype": f"customs:{'alert' if 'finding_info' in each['event'] else 'call'}",
            }
        return [each["event"] for each in received]
