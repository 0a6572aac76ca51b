"""A real API server and its controllers, and a stand-in for the kubelet that runs pods locally."""

import base64
import contextlib
import functools
import json
import os
import re
import secrets
import shutil
import signal
import ssl
import sys

import psutil
import trustme

from tests.infra.deploy.image import ROOT, confined
from tests.infra.deploy.stacks import output
from tests.support.programs import BIN, eventually, free_port, listening, need, running
from tests.support.stack import fetch
from tests.support.third_party import cached, run

CHART = ROOT / "infra/deploy/chart"
PACKAGES = ["kubernetes-helm=4.2.0", "kubernetes-server=1.34.3", "etcd=3.4.16"]


@functools.cache
def program(name):
    need("micromamba", "bwrap")  # the second is for Linux only, as these packages are

    def install(folder):
        run(
            "micromamba", "create", "--yes", "--prefix", folder / "env", "--channel", "conda-forge", *PACKAGES
        )

    return cached("kubernetes", PACKAGES, install) / "env/bin" / name


def helm(folder, *arguments, values, code=0):
    """Runs Helm, which can reach only the cluster whose kubeconfig is in the folder."""
    (folder / "values.json").write_text(json.dumps(values))
    command = [program("helm"), *arguments, CHART, "--values", folder / "values.json"]
    env = {"HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
    return output(["sh", "-c", '"$@" 2>&1', "helm", *command], code, env=env)


class Cluster(contextlib.ExitStack):
    """etcd, the API server, and the controllers that turn a StatefulSet into pods. It has no nodes."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self._port, self._token = folder, free_port(), secrets.token_hex()
        self._url = f"https://127.0.0.1:{self._port}"
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        certificate = authority.issue_cert("127.0.0.1")
        certificate.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        self._tls = ssl.create_default_context(cafile=folder / "ca.pem")
        (folder / "tokens.csv").write_text(f"{self._token},admin,1,system:masters\n")
        server = {"server": self._url, "certificate-authority": "ca.pem"}
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(kubeconfig))

    def _start(self, name, options, port=None):
        command = [program(name), *(f"--{option}={value}" for option, value in options.items())]
        process = self.enter_context(
            running(command, self.folder / f"{name}.log", port=port, cwd=self.folder)
        )
        self.callback(process.kill)  # nothing here is worth a graceful stop

    def start(self):
        etcd, peer = f"http://127.0.0.1:{(port := free_port())}", f"http://127.0.0.1:{free_port()}"
        options = {"listen-client-urls": etcd, "advertise-client-urls": etcd, "listen-peer-urls": peer}
        options |= {"initial-advertise-peer-urls": peer, "initial-cluster": f"default={peer}"}
        self._start("etcd", options, port)
        options = {
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": self._port,
            "token-auth-file": "tokens.csv",
            "service-cluster-ip-range": "10.96.0.0/24",
            "service-account-issuer": self._url,
        }
        for key in ("tls-cert", "tls-private-key", "service-account-key", "service-account-signing-key"):
            options[f"{key}-file"] = "server.pem"
        self._start("kube-apiserver", options, self._port)
        eventually(lambda: self._request("GET", "/readyz").status == 200, 120, "the API server")
        options = {"kubeconfig": "kubeconfig", "secure-port": 0, "leader-elect": "false"}
        self._start("kube-controller-manager", options | {"controllers": "statefulset,serviceaccount"})
        return self

    def _request(self, method, path, body=None):
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        return fetch(self._url + path, method, body and json.dumps(body).encode(), headers, self._tls)

    def api(self, path, create=None):
        answer = self._request("POST" if create else "GET", path, create)
        assert answer.status < 300, answer.body
        return answer.json

    def named(self, namespace, kind, group="/api/v1"):
        """The namespace's objects of this kind, by name."""
        items = self.api(f"{group}/namespaces/{namespace}/{kind}")["items"]
        return {item["metadata"]["name"]: item for item in items}

    def restricted_namespace(self, name, secrets):
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        self.api("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        for secret, files in secrets.items():
            self.api(
                f"/api/v1/namespaces/{name}/secrets", {"metadata": {"name": secret}, "stringData": files}
            )
        eventually(lambda: self.named(name, "serviceaccounts"))

    def install(self, namespace, values):
        return helm(self.folder, "upgrade", "--install", "-n", namespace, "customs", values=values)


class Pod:
    """Runs a pod's own command, user, mounts and probes. The tests' installation stands for the image."""

    def __init__(self, cluster, pod, folder):
        self._cluster, self._namespace = cluster, pod["metadata"]["namespace"]
        self.spec, self._folder = pod["spec"], folder / self._namespace / pod["metadata"]["name"]
        (self.container,) = self.spec["containers"]
        self.ports = {"8080": free_port(), "8081": free_port()}
        self.log = self._folder / "log"
        self.project()

    def _localize(self, text):
        return re.sub(r"0\.0\.0\.0:(808\d)", lambda match: f"127.0.0.1:{self.ports[match[1]]}", text)

    def _files(self, volume):
        if "configMap" in volume:
            data = self._cluster.named(self._namespace, "configmaps")[volume["configMap"]["name"]]["data"]
            return {name: self._localize(text).encode() for name, text in data.items()}
        data = self._cluster.named(self._namespace, "secrets")[volume["secret"]["secretName"]]["data"]
        items = volume["secret"].get("items") or [{"key": name, "path": name} for name in data]
        return {item["path"]: base64.b64decode(data[item["key"]]) for item in items}

    def project(self):
        """Writes ConfigMaps and Secrets as the kubelet does: to a new folder, behind the link `..data`."""
        for volume in self.spec["volumes"]:
            (folder := self._folder / volume["name"]).mkdir(parents=True, exist_ok=True)
            if "configMap" in volume or "secret" in volume:
                old = (folder / "..data").resolve()
                (new := folder / f"..{secrets.token_hex(4)}").mkdir()
                for name, content in self._files(volume).items():
                    (new / name).write_bytes(content)
                    with contextlib.suppress(FileExistsError):
                        (folder / name).symlink_to(f"..data/{name}")
                (folder / "..data_tmp").symlink_to(new.name)
                (folder / "..data_tmp").replace(folder / "..data")
                if old.name != "..data":
                    shutil.rmtree(old)

    def _process(self, command):
        assert self.container["securityContext"]["readOnlyRootFilesystem"]
        read_only, writable = {path: path for path in (sys.prefix, ROOT)}, {}
        for mount in self.container["volumeMounts"]:
            assert "subPath" not in mount  # the kubelet never updates one
            (read_only if mount.get("readOnly") else writable)[mount["mountPath"]] = (
                self._folder / mount["name"]
            )
        user = "{runAsUser}:{runAsGroup}".format(**self.spec["securityContext"])
        words = list(map(self._localize, command))
        env = {"PATH": f"{BIN}:{os.defpath}", "HOME": "/var/lib/customs/data"}
        env |= {variable["name"]: variable["value"] for variable in self.container.get("env", ())}
        return confined(words, user=user, workdir="/etc/customs", read_only=read_only, writable=writable), env

    def running(self):
        command, env = self._process(self.container["command"])
        return running(command, self.log, env=env)

    def exec(self, *command, code=0):
        command, env = self._process(command)
        return output(command, code, env=env)

    def address(self, name):
        (number,) = [port["containerPort"] for port in self.container["ports"] if port["name"] == name]
        return "127.0.0.1", self.ports[str(number)]

    def url(self, name):
        return "http://{}:{}".format(*self.address(name))

    def passes(self, kind):
        probe = self.container[f"{kind}Probe"]
        if "tcpSocket" in probe:
            return listening(self.address(probe["tcpSocket"]["port"])[1])
        with contextlib.suppress(OSError):
            return fetch(self.url(probe["httpGet"]["port"]) + probe["httpGet"]["path"]).status == 200

    def await_probes(self):
        try:
            eventually(lambda: all(map(self.passes, ("startup", "liveness", "readiness"))), 90)
        except AssertionError:
            raise AssertionError(f"the pod did not become ready:\n{self.log.read_text()[-4000:]}") from None


def terminate(confinement):
    """Sends SIGTERM to the command itself, since bubblewrap passes no signal on."""
    (command,) = psutil.Process(confinement.pid).children()
    command.send_signal(signal.SIGTERM)
