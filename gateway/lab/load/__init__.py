"""Open-loop load through whole pipelines, from a scenario or a log."""
