"""The code behind dashboards/json. `make dashboards` runs it."""

from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards import budgets, model_servers, stage

FOLDER = Path(__file__).with_name("json")


def rendered() -> dict[Path, str]:
    boards = (module.dashboard() for module in (budgets, stage, model_servers))
    encoder = JSONEncoder(sort_keys=True, indent=2)
    return {FOLDER / f"{board.uid}.json": encoder.encode(board) + "\n" for board in boards}
