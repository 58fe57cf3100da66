import pytest

from gateway.plan.loading import explain
from gateway.plan.loading.load import load
from gateway.plan.problems import PlanError
from gateway.plan.schema.plan import Plan

PLAN = """
pipelines: {p: {budget_ms: 9, stages: [{name: s, upstream: u, budget_ms: 9}]}}
upstreams: {u: {kind: http, urls: "http://u", health: {%s}}}
"""


def test_a_mistake_in_any_block_can_be_explained():
    blocks = {name for name, schema in Plan.model_json_schema()["$defs"].items() if "properties" in schema}
    assert blocks - {block.__name__ for block in explain._BLOCKS.values()} == {"ListenerTls", "Percentiles"}


@pytest.mark.parametrize(
    ("text", "fix"), [(PLAN % "" + "cors: {origin: '*'}", "'origins'"), (PLAN % "timeout_ms: 5000", "'timeout_s'")]
)
def test_a_near_miss_is_pointed_to_its_key(text, fix, tmp_path):
    with pytest.raises(PlanError, match=f"Did you mean {fix}"):
        load(tmp_path / "plan.yaml", text=text)
