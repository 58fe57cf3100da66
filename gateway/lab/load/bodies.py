"""Request bodies: a scenario's template filled in, or a sample of real ones."""

import bisect
import gzip
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any, NamedTuple
from urllib.parse import quote

import orjson

from gateway.lab.load.scenario import PLACEHOLDER, Scenario
from gateway.lab.load.script import Step
from gateway.plan.problems import PlanError, Problem, suggest

MAX_FILE_BYTES = 256 << 20  # chosen: bounds memory, since all samples are held

# Each is one token for the usual tokenisers. They are drawn at random, so that no prefix cache flatters the result.
_WORDS = re.findall(
    r"\w+",
    "time day year way man thing world life hand part child eye place work week case point home water room night "
    "school state family group country house market order price light road story fact book word side",
)
_BYTES_PER_WORD = sum(map(len, _WORDS)) / len(_WORDS) + 1
_LONGEST_PROMPT = 2_000_000  # words
_NEAREST = 5  # samples on each side of a logged size; chosen: a few, so that the bodies vary


class Sample(NamedTuple):
    body: bytes
    path: str | None = None


class Bodies:
    def __init__(self, scenario: Scenario, real_requests: Path | None) -> None:
        """Read the scenario's samples and the real requests. Raises PlanError."""
        self._stages = scenario.stages
        samples: dict[str, list[Sample]] = defaultdict(list)
        for stage, request in scenario.stages.items():
            if request.file is not None:
                samples[stage] = [Sample(_contents(Path(request.file)))]
            elif request.samples:
                listed = request.samples
                documents = listed if isinstance(listed, list) else [each for _, each in _lines(Path(listed))]
                samples[stage] = _samples_for(stage, documents)
        if real_requests is not None:
            samples |= self._real(real_requests)
        self._samples = {stage: sorted(each, key=lambda sample: len(sample.body)) for stage, each in samples.items()}

    def _real(self, path: Path) -> dict[str, list[Sample]]:
        found: dict[str, list[Sample]] = defaultdict(list)
        for number, line in _lines(path):
            if not (isinstance(line, dict) and "json" in line and isinstance(stage := line.get("stage"), str)):
                fix = 'Write it like {"stage": "generation", "json": {...}}.'
                raise PlanError(Problem(str(path), number, "This line has no `stage` or no `json`.", fix))
            if stage not in self._stages:
                cause = f"The scenario has no stage {stage[:80]!r}."
                raise PlanError(Problem(str(path), number, cause, suggest(stage, self._stages)))
            found[stage].append(_unwrapped(line))
        return found

    def of(self, step: Step, run_id: str, answer: str, rng: Random) -> Sample:
        """Return a request body for the step. `answer` is the run's latest generated text."""
        if samples := self._samples.get(step.stage):
            if step.request_bytes is not None:
                at = bisect.bisect(samples, step.request_bytes, key=lambda sample: len(sample.body))
                near = samples[max(at - _NEAREST, 0) : at + _NEAREST]
                wanted = step.request_bytes
                best = min(abs(len(sample.body) - wanted) for sample in near)
                samples = [sample for sample in near if abs(len(sample.body) - wanted) <= best + wanted / 10]
            return rng.choice(samples)
        if (template := self._stages[step.stage].template) is None:
            return Sample(b"")
        values, words = _values(step, run_id, answer), step.prompt_tokens
        if step.request_bytes is not None:
            rest = len(orjson.dumps(_filled(template, values, rng)))
            words = values["prompt_tokens"] = max(round((step.request_bytes - rest) / _BYTES_PER_WORD), 1)
        values["prompt"] = " ".join(rng.choices(_WORDS, k=min(words, _LONGEST_PROMPT)))
        return Sample(orjson.dumps(_filled(template, values, rng)))


def filled_text(text: str, step: Step, run_id: str, answer: str, rng: Random) -> str:
    """Fill the placeholders of a path or a header, percent-encoding each value."""
    if "{{" not in text:
        return text
    values = _values(step, run_id, answer) | {"prompt": " ".join(rng.choices(_WORDS, k=step.prompt_tokens))}
    return PLACEHOLDER.sub(lambda found: quote(str(_filled(found[0], values, rng)), safe=""), text)


def _values(step: Step, run_id: str, answer: str) -> dict[str, Any]:
    sizes = {"prompt_tokens": step.prompt_tokens, "answer_tokens": step.answer_tokens}
    return sizes | {"run": run_id, "prompt": "", "answer": answer}


def _samples_for(stage: str, documents: list[Any]) -> list[Sample]:
    """Return a stage's samples from plain bodies, or from lines in the format of --bodies."""
    is_wrapped = all(isinstance(each, dict) and {"stage", "json"} <= each.keys() for each in documents)
    own = [_unwrapped(each) for each in documents if each["stage"] == stage] if is_wrapped else []
    return own or [Sample(orjson.dumps(document)) for document in documents]


def _unwrapped(line: dict[str, Any]) -> Sample:
    path = line.get("path")
    return Sample(orjson.dumps(line["json"]), f"/{path.lstrip('/')}" if isinstance(path, str) else None)


def _filled(template: Any, values: dict[str, Any], rng: Random) -> Any:
    """Fill a template's placeholders. A string that is only a placeholder becomes that value, with its type."""

    def value_of(found: re.Match[str]) -> Any:
        if found[1] == "vector":
            return [round(rng.gauss(0, 1), 4) for _ in range(int(found[2] or 4))]
        return values[found[1]]

    if isinstance(template, dict):
        return {key: _filled(part, values, rng) for key, part in template.items()}
    if isinstance(template, list):
        return [_filled(part, values, rng) for part in template]
    if not isinstance(template, str):
        return template
    whole = PLACEHOLDER.fullmatch(template)
    return value_of(whole) if whole else PLACEHOLDER.sub(lambda found: str(value_of(found)), template)


def _contents(path: Path, *, unpacks: bool = False) -> bytes:
    try:
        with gzip.open(path) if unpacks and path.suffix == ".gz" else path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or "it is not whole gzip"
        raise PlanError(Problem(str(path), None, f"It cannot be read: {reason}.", "Check the path.")) from None
    if len(raw) > MAX_FILE_BYTES:
        raise PlanError(Problem(str(path), None, "It is larger than 256 MB.", "Keep a sample of it."))
    return raw


def _lines(path: Path) -> Iterator[tuple[int, Any]]:
    raw = _contents(path, unpacks=True)
    lines = re.split(r"\r\n|\r|\n", raw.decode(json.detect_encoding(raw), "replace"))
    if not any(map(str.strip, lines)):
        raise PlanError(Problem(str(path), None, "It is empty.", "Give it one JSON request a line."))
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield number, orjson.loads(line)
        except ValueError:
            raise PlanError(Problem(str(path), number, "This line is not JSON.", "Give one request a line.")) from None
