"""Commands that measure a pipeline and tune its plan."""
