"""Triton's `generate` and `generate_stream`. Each back end keeps its token limit somewhere else."""

import math
import re
from collections.abc import Iterator

from gateway.core import Request
from gateway.core.bodies.body import Document, dump, parse, present, short_name
from gateway.protocols.budget_field import NOTE_KEY
from gateway.protocols.generation.answer import Answer, StopReason, Usage, token_count, whole_number
from gateway.protocols.generation.edits import with_suffix
from gateway.protocols.generation.request import Generation
from gateway.protocols.generation.texts import Text

_SAMPLING = "sampling_parameters"  # the vLLM back end's: a JSON string that replaces `parameters`
_IDENTITY = ("id", "model_name", "model_version")
_CONSTRAINED = re.compile("guided|structured_outputs|response_format|json_schema")
# More of these than there are tokens, for any usual tokeniser. Outside ASCII, a token may be one byte.
_SMALLER_THAN_TOKENS = re.compile(rb"[A-Za-z]{1,4}|\S|\n")
_USUAL_BYTES_PER_TOKEN, _MAX_BYTES_PER_TOKEN = 4, 6  # chosen: the rule of thumb for English, and a margin above it


def _listed(value: object) -> list[object]:
    """Return an output as a list, since it holds one value, or one for each choice."""
    return value if isinstance(value, list) else [] if value is None else [value]


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")


class GenerateAnswer(Answer):
    ends_with_body = True

    def __init__(self, prompt: str) -> None:
        super().__init__(1, 0)
        self._prompt = prompt
        self._last: Document = {}
        self._parts: list[str] = []
        self._said_why = False

    def _feed(self, event: Document) -> None:
        texts = [str(text) for text in _listed(event["text_output"])]
        text = max(texts, key=len, default="")
        if not self._parts and self._prompt:
            text = text.removeprefix(self._prompt)  # the vLLM back end echoes it when not streaming
        if text:
            self.resumed |= self.finished
            self._parts.append(text)
            pieces = self.pieces
            self._count_content(text)
            if len(text) > 32:  # a whole answer comes as one event, and not every language puts spaces between words
                self.pieces = max(self.pieces, pieces + len(_utf8(text)) // _MAX_BYTES_PER_TOKEN)
        self._last, self.head = event, {key: event[key] for key in _IDENTITY if key in event}
        if counts := [token_count(count) or 0 for count in _listed(event.get("num_output_tokens"))]:
            self.counted_tokens = (self.counted_tokens or 0) + max(counts)
        reasons = _listed(event.get("finish_reason"))
        for reason in reasons:
            self._check_reason(reason)
        self.hit_limit |= "length" in reasons
        self.finished = self._said_why = bool(reasons) and not any(r in ("", "None", "not_finished") for r in reasons)

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def tokens(self, cap: int | None) -> int:
        if cap is None or self.counted_tokens is not None:
            return super().tokens(cap)
        size = len(_utf8(self.text))
        fills_the_cap = size >= 0.9 * cap * _USUAL_BYTES_PER_TOKEN
        return cap if fills_the_cap else min(max(self.pieces, math.ceil(size / _MAX_BYTES_PER_TOKEN)), cap)

    def reached(self, cap: int) -> bool:
        """Whether the answer stopped at this cap. Triton says why only if asked, so in doubt it did."""
        if self._said_why:
            return self.hit_limit
        if self.counted_tokens is not None:
            return self.counted_tokens >= cap
        text = self.text
        if len(self._parts) > 1:  # some tokens share an event, above all the bytes of one character
            return self.pieces + len(_utf8(text)) - len(text) >= 0.75 * cap
        return len(_SMALLER_THAN_TOKENS.findall(_utf8(text))) >= cap

    def _text_events(self, text: str) -> list[Document]:
        return [self.head | {"text_output": text}]

    @property
    def _states_usage(self) -> bool:
        return False

    def _ending(self, note: Document, usage: Usage, reason: StopReason) -> list[Document]:
        return [self.head | {"text_output": "", "finish_reason": reason, NOTE_KEY: note}]

    def _whole(self) -> Document:
        return self._last | {"text_output": self.text}


class Generate(Generation):
    limit_keys = ("sampling_param_max_tokens", "max_tokens")
    default_limit = 16  # the vLLM back end's
    delta_keys = ("text_output",)
    always_continues = True
    knows_shape = True  # the route says whether it streams
    # Back ends answer differently when they stream (vLLM's drops the prompt), and some cannot.
    can_assemble = can_store_stream = False

    def __init__(self, request: Request, model: str) -> None:
        super().__init__(request)
        self.model = short_name(model)
        self.streamed = request.route.endswith("_stream")
        parameters = self.document.get("parameters")
        self._places = {"top": self.document, "parameters": parameters if isinstance(parameters, dict) else {}}
        self._sampling_place = next((name for name, place in self._places.items() if _SAMPLING in place), None)
        if self._sampling_place:
            sampling = parse(str(self._places[self._sampling_place][_SAMPLING]).encode(errors="replace"))
            self.readable &= sampling is not None
            self._places = {_SAMPLING: sampling or {}, **self._places}
        self.readable &= isinstance(parameters, dict | None)

    @property
    def streams_each_token(self) -> bool:
        # Without `stream`, generate_stream sends the whole answer as one event.
        return self.streamed and any(self._stated("stream", "streaming"))

    @property
    def lowest_cap(self) -> int:
        stated = self._stated("min_tokens", "min_length", "sampling_param_min_tokens")
        return max(whole_number(each) or 1 for each in stated)

    @property
    def thinking_budget(self) -> int:
        return max(whole_number(each) or 0 for each in self._stated("thinking_token_budget"))

    def _stated(self, *keys: str) -> list[object]:
        return [place.get(key) for place in self._places.values() for key in keys]

    @property
    def _choices(self) -> int:
        return max(whole_number(each) or 1 for each in self._stated("n", "beam_width"))

    def _refers_to_text(self) -> bool:
        return any(self._stated("logprobs", "return_logprobs", "return_log_probs"))

    def texts_in(self, document: Document) -> Iterator[Text]:
        prompt = self.document.get("text_input")
        echo = prompt if isinstance(prompt, str) and not self.streams_each_token else ""  # the caller's own words
        return (text._replace(value=text.value.removeprefix(echo)) for text in super().texts_in(document))

    def streaming(self, document: Document) -> Document:
        return document  # the route says whether it streams

    def continued(self, text: str) -> Document | None:
        return with_suffix(self.document, "text_input", text)

    def without_tool_calls(self) -> Document | None:
        return None

    def _is_structured(self) -> bool:
        return any(
            value and _CONSTRAINED.search(key) for place in self._places.values() for key, value in place.items()
        )

    def _limits(self) -> Document:
        # With `sampling_parameters` present, a limit anywhere else is not read.
        names = [_SAMPLING] if self._sampling_place else list(self._places)
        return present({f"{name}.{key}": self._places[name].get(key) for name in names for key in self.limit_keys})

    def _with_limits(self, limits: Document) -> Document:
        places = {name: dict(place) for name, place in self._places.items()}
        for path, cap in limits.items():
            name, _, key = path.rpartition(".")
            places[name or (_SAMPLING if self._sampling_place else "parameters")][key] = cap
        if self._sampling_place:
            places[self._sampling_place][_SAMPLING] = dump(places[_SAMPLING]).decode()
        return places["top"] | ({"parameters": places["parameters"]} if places["parameters"] else {})

    def new_answer(self) -> Answer:
        prompt = self.document.get("text_input")
        return GenerateAnswer(prompt if isinstance(prompt, str) else "")

    def compose(self, text: str, reason: StopReason = "stop") -> Document:
        why = {} if reason == "stop" else {"finish_reason": reason}
        return {"model_name": self.model, "model_version": "1", "text_output": text, **why}

    def events_of(self, whole: Document) -> list[Document]:
        return [dict(whole)]
