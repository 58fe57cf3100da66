"""The dashboards as Grafana reads them: from their JSON files."""

import json
from pathlib import Path

BOARDS = [json.loads(path.read_text()) for path in sorted(Path(__file__).parents[2].glob("dashboards/json/*.json"))]


def panels(board):
    return [panel for panel in board["panels"] if panel["type"] != "row"]
