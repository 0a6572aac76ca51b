"""The labels and destinations that `init` proposes."""

import pytest

from console.services.policy.labels import label
from infra.config_file import load_config
from tests.support.programs import customs
from tests.support.upstream import Upstream, tool


def taking(*names):
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}}


@pytest.mark.parametrize(
    ("name", "hints", "inputs", "labels", "destinations"),
    [
        ("sendMail", {}, ("to", "cc", "body"), ["outbound"], ["to", "cc"]),
        ("screenshot", {"readOnlyHint": True}, ("pageUrl",), ["outbound"], ["pageUrl"]),
        ("lookup", {"readOnlyHint": True, "openWorldHint": True}, (), ["untrusted"], []),
        ("announce", {"openWorldHint": True}, ("channel",), ["outbound"], ["channel"]),
        ("tidy", {"destructiveHint": True}, (), ["destructive"], []),
        ("list_dropped", {"readOnlyHint": True}, ("to",), [], []),
    ],
)
def test_a_guess_reads_the_name_the_annotations_and_the_schema(name, hints, inputs, labels, destinations):
    assert label(tool(name, annotations=hints, inputSchema=taking(*inputs)), [name]) == (
        labels,
        destinations,
        False,
    )


def test_init_writes_reviewed_labels_and_leaves_guesses_as_comments(tmp_path):
    with Upstream([tool("fetch", inputSchema=taking("url")), tool("delete_cache")]).running() as upstream:
        customs("init", upstream.url, "--route", "web", cwd=tmp_path)
    tools = load_config(path := tmp_path / "customs.yaml").routes["web"].tools
    assert {name: (it.labels, it.destinations) for name, it in tools.items()} == {
        "fetch": (["untrusted", "outbound"], ["url"])
    }
    path.write_text(path.read_text().replace('# "delete_cache"', '"delete_cache"'))
    assert "my-agent is contained" in customs("check", cwd=tmp_path).stdout
