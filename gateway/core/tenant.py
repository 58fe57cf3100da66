"""Whose a call is, when capacity is shared out."""

import hashlib
from typing import Literal, NamedTuple


class Tenant(NamedTuple):
    source: Literal["key", "header", "pipeline"]
    name: str  # from the plan; for a header, a digest of its value
    weight: float = 1.0

    @classmethod
    def of_header(cls, value: bytes) -> "Tenant":
        return cls("header", f"sha256:{hashlib.sha256(value).hexdigest()[:16]}")

    @property
    def label(self) -> str:
        """For metrics, where callers must not be able to add series."""
        return OTHERS.name if self.source == "header" else self.name

    @property
    def logged_name(self) -> str | None:
        return None if self.source == "pipeline" else self.name


NOBODY = Tenant("pipeline", "")  # of the gateway's own calls
OTHERS = Tenant("header", "(other)")  # stands for the tenants that a table has no room for
