import sys

from prometheus_client.parser import text_string_to_metric_families

from infra import metrics
from schemas.config import Config
from tests.support.programs import eventually, running

OTHER = """
import asyncio, sys
from infra import metrics
from schemas.config import Config
async def main():
    metrics.CALLS.add(('me"trics', "pass", "ok"), 2)
    metrics.CALL_SECONDS.observe(('me"trics',), 0.01)
    metrics.STAGE_LAG.set(('me"trics',), 7)
    async with metrics.publishing(Config(data_dir=sys.argv[1])):
        await asyncio.sleep(600)
asyncio.run(main())
"""


def samples(config):
    families = text_string_to_metric_families(metrics.render(config).decode())
    ours = [
        sample for family in families for sample in family.samples if 'me"trics' in sample.labels.values()
    ]
    return {(sample.name, sample.labels.get("le")): sample.value for sample in ours}


def test_live_processes_are_merged_and_a_killed_one_is_dropped(tmp_path):
    config = Config(data_dir=tmp_path)
    metrics.CALLS.add(('me"trics', "pass", "ok"), 1)
    metrics.CALL_SECONDS.observe(('me"trics',), 1000)
    metrics.STAGE_LAG.set(('me"trics',), 5)
    with running([sys.executable, "-P", "-c", OTHER, tmp_path], tmp_path / "log") as other:
        eventually(lambda: samples(config)["customs_calls_total", None] == 3)
        merged = samples(config)
        other.kill()
        other.wait()
    assert [merged["customs_call_seconds_bucket", le] for le in ("0.005", "0.01", "+Inf")] == [0, 1, 2]
    assert merged["customs_call_seconds_sum", None] == 1000.01
    assert merged["customs_stage_lag", None] == 7
    assert samples(config)["customs_calls_total", None] == 1
    assert not list((tmp_path / "metrics").iterdir())
