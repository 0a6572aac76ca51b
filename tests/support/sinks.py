"""What receives alerts and audit rows in tests."""

import contextlib
import functools
import os
import shutil
from pathlib import Path

import jsonschema_rs
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

from tests.support.programs import need, running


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
