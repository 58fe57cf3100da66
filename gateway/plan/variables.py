"""`${VAR}` and `${VAR:-default}`.

They are masked before YAML is parsed, since braces would break `[${URL}]`, and filled afterwards,
so that a value cannot change the plan's structure and a comment needs no variable to be set.
"""

import re
from collections.abc import Mapping

from gateway.plan.problems import Mistake

_REFERENCE = re.compile(r"\$\$\{|\$\{(?:[^{}\n]|\{[^{}\n]*\})*\}")
_PARTS = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^{}]*))?\}")
_MASK = re.compile("\U000f0000(\\d+)\U000f0001")  # private-use characters, which YAML takes as text


class Variables:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._references: dict[str, str] = {}

    def mask(self, text: str) -> str:
        def hide(found: re.Match[str]) -> str:
            number = str(len(self._references))
            self._references[number] = found[0]
            return f"\U000f0000{number}\U000f0001"

        return _REFERENCE.sub(hide, text)

    def fill(self, text: str) -> str:
        return _MASK.sub(lambda found: self._value(self._references.get(found[1], found[0])), text)

    def _value(self, reference: str) -> str:
        if reference == "$${":
            return "${"
        parts = _PARTS.fullmatch(reference)
        if parts is None:
            raise Mistake(
                "A ${...} here is not a variable.",
                "Write ${NAME} or ${NAME:-default}, with no other ${...} inside; $${ gives a literal ${.",
            )
        name, default = parts.groups()
        value = self._environment.get(name)
        if not value and default is not None:
            return default
        if value is None:
            raise Mistake(
                f"The environment variable {name} is not set.", f"Set it, or give a default: ${{{name}:-value}}."
            )
        return value
