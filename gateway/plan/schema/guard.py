"""The `guard` block: how text is put to a safety stage, and how its verdict is read."""

import json
import re
from difflib import get_close_matches
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from gateway.plan.problems import Mistake
from gateway.plan.schema.block import Block
from gateway.plan.schema.values import Count, Flag, Json, Number, Target, one_or_many

TEXT, PROMPT = "{text}", "{prompt}"


def _as_texts(value: object) -> object:
    """A flag or a class's number is matched as JSON writes it."""
    values = one_or_many(value)
    assert isinstance(values, list)
    return [json.dumps(each) if isinstance(each, bool | int) else each for each in values]


class Guard(Block):
    """Has a safety stage check generated text before the caller sees it."""

    stage: str
    """The later stage of this pipeline that gives the verdicts."""
    path: Target
    """Its route, such as /classify."""
    request: Json
    """The JSON body of a check. In its strings, {text} becomes the piece to check, and {prompt} the user's turn."""
    verdict: str
    """Where the answer has its verdict, such as data.0.probs.0. A * stands for every item."""
    above: Number | None = Field(default=None, allow_inf_nan=False)
    """A score above this is an objection."""
    matches: Annotated[list[str], BeforeValidator(_as_texts, list[str | int] | str | bool | int)] = Field([])
    """A verdict in which one of these regular expressions is found, in any case, is an objection."""
    refusal: str = Field(default="That cannot be shown.", min_length=1, max_length=1000)
    """What the caller gets in place of the rest of the answer."""
    input: Flag = False
    """Also check the user's turn, while the model reads it."""
    max_bytes: Count = Field(default=500, ge=100, le=100_000)
    """The most UTF-8 in one check. No tokeniser makes more tokens than bytes, so the default fits a model of 512."""

    @field_validator("request")
    @classmethod
    def _has_a_place_for_the_text(cls, request: object) -> object:
        written = json.dumps(request)
        if not isinstance(request, dict | list) or TEXT not in written:
            fix = 'Write it in a string, with quotes: {input: "{text}"}.'
            raise Mistake("must be JSON with {text} in it, or nothing would be checked.", fix)
        for found in re.finditer(r"\{+\s*(\w{3,8})\s*\}+", written):
            if found[0] not in (TEXT, PROMPT) and get_close_matches(found[1].lower(), ("text", "prompt"), cutoff=0.7):
                raise Mistake(f"has {found[0]}, which is not a placeholder.", "Write {text} or {prompt}.")
        return request

    @field_validator("verdict")
    @classmethod
    def _as_dotted_path(cls, path: str) -> str:
        """People also write it as jq and JSONPath do."""
        dotted = re.sub(r"\[(-?\d+|\*)\]", r".\1", path.strip().removeprefix("$")).removeprefix(".")
        if not all(dotted.split(".")) or "[" in dotted:
            raise Mistake("is not a path into JSON.", "Join its keys and positions with dots: data.0.probs.0.")
        return dotted

    @field_validator("matches")
    @classmethod
    def _are_expressions(cls, patterns: list[str]) -> list[str]:
        for pattern in patterns:
            try:
                re.compile(pattern)
            except re.error as error:
                fix = "Put \\ before a sign that is meant as it is."
                raise Mistake(f"is not a regular expression: {error}.", fix) from None
            if "" in pattern.split("|"):
                raise Mistake("would match any verdict.", "Write the label that objects, such as unsafe.")
        return patterns

    @model_validator(mode="after")
    def _has_one_rule(self) -> Self:
        if (self.above is None) == (not self.matches):
            raise Mistake("needs either `above`, for a score, or `matches`.", "Give exactly one of the two.")
        return self

    @property
    def sends_prompt(self) -> bool:
        return PROMPT in json.dumps(self.request)
