"""The Helm chart: linted, installed into a real API server, and its pods run as local processes."""

import asyncio
import contextlib
import json
import re
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from ruamel.yaml import YAML

from infra.config_file import load_config
from schemas.config.restart import NEEDS_RESTART
from tests.infra.deploy.image import ROOT
from tests.infra.deploy.kubernetes import Cluster, Pod, helm, terminate
from tests.support import clickhouse
from tests.support.kafka import kafka_settings
from tests.support.programs import customs, eventually
from tests.support.stack import ISSUER, KEY_SET, Stack, fetch
from tests.support.upstream import Upstream, text_result, tool

pytestmark = pytest.mark.timeout(600)

HOST = "mcp.example.com"
SERVICES = {
    "kafka": {"bootstrap": "kafka:9092"},
    "clickhouse": {"url": "http://store"},
    "state": {"url": "x"},
}
NETWORKING = "/apis/networking.k8s.io/v1"
# It accepts any content, so the Prometheus operator's own schema is not applied.
SERVICE_MONITORS = {
    "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
                },
            }
        ],
    },
}


def values(config, **more):
    usual = {"public_url": f"https://{HOST}", "issuers": [{"issuer": ISSUER, "jwks_file": "jwks.json"}]}
    files = {"jwks.json": json.dumps(KEY_SET)}
    text = "".join(f"{key}: {json.dumps(value)}\n" for key, value in (usual | config).items())
    return {"image": {"repository": "customs"}, "config": text, "files": files, **more}


def rendered(folder, given):
    return list(YAML(typ="safe").load_all(helm(folder, "template", "customs", values=given)))


def routes(upstream, *tools):
    return {"routes": {"crm": {"upstream": upstream, "agents": {"bot": {"tools": list(tools)}}}}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start().api("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", SERVICE_MONITORS)
        yield cluster


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    customs("keys", "create", folder)
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.fixture
def upstream():
    with Upstream([tool("echo"), tool("slow")]).running() as server:
        yield server


@pytest.fixture
def call(tmp_path):
    """Calls a tool at one pod, as the ingress would."""
    caller = Stack(tmp_path / "caller", public_url=f"https://{HOST}")

    def call(pod, name):
        _, *request = caller.request("tools/call", {"name": name}, headers={"Host": HOST})
        return fetch(f"{pod.url('mcp')}/crm/mcp", *request)

    return call


def pods_of(cluster, namespace, count, folder):
    """The pods that the controller has made, and the restricted profile has admitted."""
    eventually(lambda: len(cluster.named(namespace, "pods")) == count, what=f"{count} pods")
    found = cluster.named(namespace, "pods")
    return {name.removeprefix("customs-"): Pod(cluster, pod, folder) for name, pod in found.items()}


def signs_in(pod):
    link = re.search(r"http://\S+", pod.exec("customs", "console", "--link"))[0]
    browser = urllib.request.build_opener(
        urllib.request.HTTPCookieProcessor(), urllib.request.ProxyHandler({})
    )
    browser.open(link)
    return b"person-1" in browser.open(f"{pod.url('admin')}/calls").read()


def test_both_forms_and_the_manuals_values_pass_lint(tmp_path):
    everything = {"ingress": {"enabled": True}, "serviceMonitor": {"enabled": True}}
    example = re.search(r"(?s)```yml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text())[1]
    manual = values(SERVICES) | YAML(typ="safe").load(example)
    for given in (values(SERVICES, **everything), values({}, standalone=True, **everything), manual):
        helm(tmp_path, "lint", "--strict", values=given)
        assert "StatefulSet" in {each["kind"] for each in rendered(tmp_path, given)}


@pytest.mark.parametrize(
    ("given", "named"),
    [
        (values({}), "config.kafka is required"),
        (values(SERVICES | {"public_url": ""}), "config.public_url is required"),
        (values(SERVICES, gateway={"replicaCount": 3}), "replicaCount"),
        (values(SERVICES) | {"config": "routes: ["}, "config must be YAML"),
        (values(SERVICES) | {"config": json.dumps(SERVICES)}, "config must be YAML"),
        (values(SERVICES) | {"image": {}}, "image.repository is required"),
    ],
)
def test_a_mistake_in_the_values_is_named(tmp_path, given, named):
    assert named in helm(tmp_path, "template", "customs", values=given, code=1)


def test_the_configuration_keeps_its_order_and_its_words_however_it_was_saved(tmp_path):
    text = """listen: 127.0.0.1:1
public_url: https://mcp.example.com
routes:
  crm:
    upstream: http://crm/mcp
    agents: {"z*": {tools: [no]}, "*a": {}}"""
    for spelling in (text, "\ufeff" + text.replace("\n", "\r\n"), f"---\n{text}\n\n"):
        objects = rendered(tmp_path, values({}, standalone=True) | {"config": spelling})
        (written,) = [each["data"]["customs.yaml"] for each in objects if each["kind"] == "ConfigMap"]
        (tmp_path / "customs.yaml").write_text(written)
        config = load_config(tmp_path / "customs.yaml")
        assert config.listen == "0.0.0.0:8080" and list(config.routes["crm"].agents) == ["z*", "*a"]
        assert "[no]" in written


def test_pods_are_replaced_for_each_key_that_needs_a_restart_and_not_for_policy(tmp_path):
    def templates(**change):
        objects = rendered(tmp_path, values(SERVICES | change))
        return [each["spec"]["template"] for each in objects if each["kind"] == "StatefulSet"]

    before = templates()
    assert templates(routes={"crm": {}}) == before
    for key in set(NEEDS_RESTART) - {"listen", "admin_listen", "data_dir", "keys_dir"}:  # the chart's own
        assert templates(**{key: {"changed": 1}}) != before, key
    assert templates(limits={"drain_seconds": 99.5})[0]["spec"]["terminationGracePeriodSeconds"] > 105


def test_keys_are_never_made_over_others_and_rotate_in_their_folder(tmp_path):
    customs("keys", "create", "keys", cwd=tmp_path)
    first = json.loads((tmp_path / "keys/seal.json").read_text())["secrets"]
    assert "not empty" in customs("keys", "create", "keys", cwd=tmp_path, code=1).stderr
    customs("keys", "rotate", "seal", "--folder", "keys", cwd=tmp_path)
    assert json.loads((tmp_path / "keys/seal.json").read_text())["secrets"][1:] == first
    customs("keys", "rotate", "seal", "--folder", ".", cwd=tmp_path, code=1)


def test_the_api_server_takes_the_ingress_the_policies_the_budget_and_the_monitor(cluster):
    cluster.restricted_namespace("edge", {})
    policy = {"callers": [], "monitoring": [], "egress": [{"ports": [{"port": 443}]}]}
    given = values(
        SERVICES | {"console": {"url": "https://console.example.com"}},
        ingress={"enabled": True},
        serviceMonitor={"enabled": True},
        networkPolicy=policy,
    )
    assert "warning" not in cluster.install("edge", given).lower()

    ingress = cluster.named("edge", "ingresses", NETWORKING)["customs"]
    nginx = {name.rpartition("/")[2]: value for name, value in ingress["metadata"]["annotations"].items()}
    assert (nginx["proxy-buffering"], nginx["upstream-hash-by"]) == ("off", "$http_authorization")
    services, pods = cluster.named("edge", "services"), lambda: cluster.named("edge", "pods")
    eventually(lambda: len(pods()) == 4)

    def selected(labels):
        return {name for name, pod in pods().items() if labels.items() <= pod["metadata"]["labels"].items()}

    gateways = {"customs-gateway-0", "customs-gateway-1"}
    assert {
        rule["host"] + path["path"]: selected(
            services[path["backend"]["service"]["name"]]["spec"]["selector"]
        )
        for rule in ingress["spec"]["rules"]
        for path in rule["http"]["paths"]
    } == {
        f"{HOST}/": gateways,
        "console.example.com/": {"customs-console-0"},
        "console.example.com/metrics": gateways,
    }
    (budget,) = cluster.named("edge", "poddisruptionbudgets", "/apis/policy/v1").values()
    assert selected(budget["spec"]["selector"]["matchLabels"]) == gateways
    (monitor,) = cluster.named("edge", "servicemonitors", "/apis/monitoring.coreos.com/v1").values()
    scraped = services["customs-admin"]["spec"]
    assert monitor["spec"]["endpoints"][0]["port"] == scraped["ports"][0]["name"]
    assert selected(scraped["selector"]) == set(pods())
    admitted = {
        name: [(rule["ports"][0]["port"], len(rule["from"])) for rule in each["spec"].get("ingress", ())]
        for name, each in cluster.named("edge", "networkpolicies", NETWORKING).items()
    }
    assert admitted == {
        "customs-gateway": [(8080, 1)],
        "customs-console": [(8081, 1)],
        "customs-processors": [],
    }


def test_one_pod_runs_a_stdio_server_with_no_other_service_and_keeps_its_record(
    cluster, keys, call, tmp_path
):
    program = {"command": [sys.executable, str(ROOT / "tests/support/child.py"), "2025-11-25"]}
    cluster.restricted_namespace("small", {"customs-keys": keys})
    cluster.install("small", values(routes(program, "show"), standalone=True))
    (pod,) = pods_of(cluster, "small", 1, tmp_path).values()
    with pod.running() as process:
        pod.await_probes()
        assert "argv" in call(pod, "show").text
        eventually(lambda: signs_in(pod))
        terminate(process)
        assert process.wait(60) == 0, pod.log.read_text()
    assert "person-1" in pod.exec("customs", "audit", "calls", "--format", "jsonl")
    pod.exec("customs", "audit", "verify")


def test_replicas_serve_reload_in_place_and_drain(cluster, keys, upstream, call, postgres, tmp_path):
    async def slow(_):
        await asyncio.sleep(2)
        return text_result("finished")

    upstream.answers["slow"] = slow
    cluster.restricted_namespace(
        "full", {"customs-keys": keys, "passwords": {"state": postgres.new_database()}}
    )
    with contextlib.ExitStack() as stack:
        services = {
            "kafka": kafka_settings(),
            "clickhouse": clickhouse.settings(stack.enter_context(clickhouse.server(tmp_path / "store"))),
            "state": {"url": "${file:/run/secrets/customs/state}"},
        }
        cluster.install("full", values(services | routes(upstream.url, "echo"), passwordsSecret="passwords"))
        pods = pods_of(cluster, "full", 4, tmp_path)
        processes = {name: stack.enter_context(pod.running()) for name, pod in pods.items()}
        gateways = [pods["gateway-0"], pods["gateway-1"]]
        for pod in pods.values():
            pod.await_probes()
            assert fetch(f"{pod.url('admin')}/metrics").status == 200
        for pod in gateways:
            assert not call(pod, "echo").result.get("isError")
            assert b"finished" not in call(pod, "slow").body
        assert "checkpoint" not in gateways[0].exec("ls", "/run/secrets/keys")
        gateways[0].exec("customs", "doctor")

        cluster.install("full", values(services | routes(upstream.url, "*"), passwordsSecret="passwords"))
        sets = cluster.named("full", "statefulsets", "/apis/apps/v1").values()
        assert {each["metadata"]["generation"] for each in sets} == {1}
        for pod in pods.values():
            pod.project()
        for pod in gateways:
            eventually(lambda pod=pod: b"finished" in call(pod, "slow").body, what="the new policy")

        with ThreadPoolExecutor() as pool:
            before, last = len(upstream.calls), pool.submit(call, gateways[0], "slow")
            eventually(lambda: len(upstream.calls) > before)
            terminate(processes["gateway-0"])
            assert last.result().text == "finished"
        assert processes["gateway-0"].wait(60) == 0

        def passed():
            rows = pods["console-0"].exec("customs", "audit", "calls", "--format", "jsonl").splitlines()
            return sum(json.loads(row)["decision"] == "pass" for row in rows)

        eventually(lambda: passed() == 5, what="a row for each call that passed")
        pods["processors-0"].exec("customs", "audit", "verify")
        assert signs_in(pods["console-0"])
