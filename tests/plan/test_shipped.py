"""The files in config/, and the plans in the docs."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import trustme
import yaml

from gateway.plan.loading.load import load
from gateway.plan.schema import plan as schema

ROOT = Path(__file__).parents[2]
SCHEMA_FILE = ROOT / "config" / "plan.schema.json"
PLANS = sorted([*ROOT.glob("config/*.yaml"), *ROOT.glob("examples/*/*.yaml"), *ROOT.glob("deploy/**/plan.yaml")])


def test_the_schema_file_is_current():
    assert SCHEMA_FILE.read_text() == schema.json_schema(), "Run `make schema`."


@pytest.mark.parametrize("path", PLANS, ids=lambda path: str(path.relative_to(ROOT)))
def test_a_shipped_plan_loads_with_no_warning_and_satisfies_the_schema(path):
    assert load(path, {}).warnings == []
    jsonschema.validate(yaml.safe_load(path.read_text()), json.loads(SCHEMA_FILE.read_text()))


def test_the_schema_flags_a_misspelt_key():
    plan = {"pipelines": {"p": {"budget_ms": 1, "stages": [{"name": "s", "budgt_ms": 1}]}}}
    with pytest.raises(jsonschema.ValidationError, match="budgt_ms"):
        jsonschema.validate(plan, json.loads(SCHEMA_FILE.read_text()))


def test_every_whole_plan_in_the_docs_loads(tmp_path):
    pages = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    blocks = re.findall(r"```yaml\n(.*?)```", pages, re.DOTALL)
    plans = [block for block in blocks if re.search(r"^pipelines:", block, re.MULTILINE)]
    assert plans
    (secrets := tmp_path / "secrets").mkdir()
    (secrets / "keys").write_text("key")
    for name in ("ca", "server", "client"):
        issued = trustme.CA().issue_cert("a.test")
        issued.cert_chain_pems[0].write_to_path(secrets / f"{name}.crt")
        issued.private_key_pem.write_to_path(secrets / f"{name}.key")
    for text in plans:
        (tmp_path / "plan.yaml").write_text(text)
        assert load(tmp_path / "plan.yaml", {"LLM_KEY": "key"}).warnings == []


def test_the_docs_name_every_key():
    page = (ROOT / "docs" / "plan.md").read_text()
    blocks = json.loads(schema.json_schema())
    keys = {key for block in (blocks, *blocks["$defs"].values()) for key in block.get("properties", ())}
    assert [key for key in keys if not re.search(rf"[`.]{key}`", page)] == []
