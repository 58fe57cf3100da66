"""`${VAR}`, `${VAR:-default}` and `${file:PATH}`.

They are masked before YAML is parsed, since braces would break `[${URL}]`, and filled afterwards,
so that a value cannot change the plan's structure and a comment needs no variable to be set.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from gateway.plan.problems import Mistake

REFERENCE = re.compile(r"\$\$\{|\$\{(?:[^{}\n]|\{[^{}\n]*\})*\}")
_PARTS = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^{}]*))?\}")
_FILE = re.compile(r"\$\{file:(?!-)([^{}]+)\}")
_ABSENT = "unset"
_SHORTEST_SECRET = 12  # chosen: shorter values are mostly ports and names, which messages should show
_MAX_FILE_BYTES = 64 << 10  # chosen: ample for a secret or a list of keys
_MASK = re.compile("\U000f0000(\\d+)\U000f0001")  # private-use characters, which YAML takes as text


class Variables:
    def __init__(self, environment: Mapping[str, str], folder: Path, *, needs_secrets: bool = True) -> None:
        self._needs_secrets = needs_secrets
        self.files: list[Path] = []  # those that have been read
        self.unset: list[str] = []
        self._environment, self._folder = environment, folder
        self._references: dict[str, str] = {}
        self._secrets: dict[str, str] = {}

    def mask(self, text: str) -> str:
        def hide(found: re.Match[str]) -> str:
            number = str(len(self._references))
            self._references[number] = found[0]
            return f"\U000f0000{number}\U000f0001"

        return REFERENCE.sub(hide, text)

    def fill(self, text: str) -> str:
        def filled(found: re.Match[str]) -> str:
            reference = self._references.get(found[1], found[0])
            value = self._value(reference)
            if len(value.strip()) >= _SHORTEST_SECRET and value not in reference:
                self._secrets[value.strip()] = reference
            return value

        return _MASK.sub(filled, text)

    def hide(self, message: str) -> str:
        """Replace variables' values in a message with their references, since a secret may be under the wrong key."""
        for value, reference in self._secrets.items():
            for quoted in (value, value[:80], value[:40]):
                message = message.replace(quoted, reference)
        return message

    def _value(self, reference: str) -> str:
        if reference == "$${":
            return "${"
        if named := _FILE.fullmatch(reference):
            return self._contents(self._folder / named[1].strip())
        parts = _PARTS.fullmatch(reference)
        if parts is None:
            raise Mistake(
                "A ${...} here is not a variable.",
                "Write ${NAME}, ${NAME:-default} or ${file:PATH}, with no other ${...} inside; $${ gives a literal ${.",
            )
        name, default = parts.groups()
        value = self._environment.get(name)
        if not value and default is not None:
            return default
        if value is None and not self._needs_secrets:
            self.unset.append(name)
            return _ABSENT
        if value is None:
            raise Mistake(
                f"The environment variable {name} is not set.", f"Set it, or give a default: ${{{name}:-value}}."
            )
        return value

    def _contents(self, path: Path) -> str:
        self.files.append(path)
        try:
            with path.open("rb") as file:
                raw = file.read(_MAX_FILE_BYTES + 1)
            if len(raw) <= _MAX_FILE_BYTES:
                return raw.decode(json.detect_encoding(raw)).strip()
            reason = "it is larger than 64 KB"
        except OSError as error:
            reason = error.strerror or "it cannot be opened"
        except ValueError:
            reason = "it is not text"
        if not self._needs_secrets:
            self.unset.append(str(path))
            return _ABSENT
        raise Mistake(f"The file {path} cannot be read: {reason}.", "Give its path, from the plan's folder.")
