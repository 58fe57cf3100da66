"""The few shapes of query that the dashboards use. They need no recording rule, so an import is enough."""

PIPELINE = 'pipeline="$pipeline"'
# Grafana escapes a variable for a regular expression only if it can hold several values.
ONE_STAGE = f'{PIPELINE}, stage="$stage"'
STAGES = f'{PIPELINE}, stage=~"$stage"'

STEP = "$__rate_interval"
LATELY = "5m"
PERCENTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99}


def rate(metric: str, selector: str, by: str = "", over: str = STEP) -> str:
    return f"sum{f' by ({by}) ' if by else ''}(rate({metric}{{{selector}}}[{over}]))"


def quantile(share: float, histogram: str, selector: str, by: str = "", over: str = STEP) -> str:
    return f"histogram_quantile({share}, {rate(f'{histogram}_bucket', selector, f'{by}, le' if by else 'le', over)})"


def ratio(part: str, whole: str) -> str:
    """With no traffic it has no value, rather than NaN."""
    return f"{part} / ({whole} > 0)"


def mean(histogram: str, selector: str, by: str = "") -> str:
    return ratio(rate(f"{histogram}_sum", selector, by), rate(f"{histogram}_count", selector, by))
