"""The generated reference, the published schemas, and the sample alerting rules."""

import re

import pytest
from ruamel.yaml import YAML

from docs.generate import generated
from infra import metrics
from tests.infra.deploy.image import ROOT
from tests.infra.deploy.stacks import output
from tests.support.kafka import published_schema
from tests.support.programs import need

RULES = ROOT / "infra/deploy/prometheus-rules.yaml"


def test_the_reference_and_the_schemas_are_current():
    texts = generated()
    committed = {path for folder in ("reference", "schemas") for path in (ROOT / "docs" / folder).iterdir()}
    assert committed == set(texts)
    stale = [path.name for path, text in texts.items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "run .venv/bin/python docs/generate.py"


@pytest.mark.parametrize("path", ["console/demo/customs.yaml", "infra/deploy/customs/customs.yaml"])
def test_the_configurations_schema_accepts_ours_and_refuses_a_misspelt_key(path):
    settings, schema = YAML(typ="safe").load(ROOT / path), published_schema("configuration")
    schema.validate(settings)
    settings["routes"]["crm"]["agent"] = {}
    assert not schema.is_valid(settings)


def test_the_alerting_rules_name_only_metrics_and_labels_that_exist():
    labels = {metric.name: metric.labels for metric in metrics.CATALOGUE}
    selectors = re.findall(r"(customs_\w+)(?:\{(.*?)\})?", RULES.read_text())
    assert selectors
    for name, matchers in selectors:
        assert set(re.findall(r'(\w+)[=!~]+"', matchers)) <= set(labels[name])


def test_prometheus_fires_each_rule_when_it_should():
    need("promtool")
    cases = ROOT / "tests/infra/deploy/prometheus-cases.yaml"
    output(["promtool", "test", "rules", cases])
    assert set(re.findall(r"Customs[A-Z]\w+", cases.read_text())) == set(
        re.findall(r"alert: (\w+)", RULES.read_text())
    )
