import json
import re
from collections import Counter
from pathlib import Path

import pytest
import yaml

import dashboards
from tests.support.dashboards import BOARDS, panels

ROOT = Path(__file__).parents[1]

each_board = pytest.mark.parametrize("board", BOARDS, ids=lambda board: board["uid"])


def test_the_json_is_current():
    stored = {path: path.read_text() for path in dashboards.FOLDER.iterdir()}
    assert stored == dashboards.rendered(), "Run `make dashboards`."


@each_board
def test_every_panel_has_a_description_a_unit_thresholds_and_the_chosen_data_source(board):
    for panel in panels(board):
        defaults = panel["fieldConfig"]["defaults"]
        assert panel["description"] and defaults["unit"] and defaults["thresholds"]["steps"][0]["value"] is None
        assert {each["datasource"]["uid"] for each in [panel, *panel["targets"]]} == {"${datasource}"}


@each_board
def test_panels_fill_their_rows_and_do_not_overlap(board):
    places = [panel["gridPos"] for panel in board["panels"]]
    cells = Counter((p["x"] + x, p["y"] + y) for p in places for x in range(p["w"]) for y in range(p["h"]))
    assert set(cells.values()) == {1} and len(cells) == 24 * (max(y for _, y in cells) + 1)


@each_board
def test_each_variable_is_defined_and_matched_as_grafana_escapes_it(board):
    variables = {variable["name"]: variable for variable in board["templating"]["list"]}
    assert list(variables)[:3] == ["datasource", "pipeline", "stage"]
    uses = set(re.findall(r'(=~?)\\"\$(\w+)', json.dumps(board)))
    assert uses == {("=~" if each["multi"] else "=", name) for name, each in variables.items() if name != "datasource"}


def test_every_alert_links_to_its_own_part_of_the_runbook():
    groups = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())["groups"]
    links = {rule["alert"]: rule["annotations"]["runbook_url"] for group in groups for rule in group["rules"]}
    headings = re.findall(r"^#+ (\w+)$", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    assert all(name in headings and link.endswith(f"/runbook.md#{name.lower()}") for name, link in links.items())
