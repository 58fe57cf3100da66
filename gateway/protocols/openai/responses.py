"""A request to `/v1/responses`."""

from collections.abc import Iterator

from gateway.core.bodies.body import Document, dump, parse, short_name
from gateway.protocols.generation.answer import Answer, StopReason
from gateway.protocols.generation.edits import (
    TEMPLATE_WITHOUT_THINKING,
    ThinkingLimit,
    with_last_message,
    with_suffix,
    with_user_text,
)
from gateway.protocols.generation.request import Generation
from gateway.protocols.generation.texts import Text
from gateway.protocols.openai.responses_answer import (
    AT_THE_LIMIT,
    NOT_STORED,
    STATUSES,
    ResponsesAnswer,
    numbered,
    part_endings,
    place_of,
    text_part,
    usage_of,
)

_WRITTEN = ("output", "output_text", "error")  # the rest of a response repeats its request


class Responses(Generation):
    limit_keys = ("max_output_tokens",)

    @staticmethod
    def keeps_state(document: Document) -> bool:
        """Whether a request relies on stored state.

        `store` defaults to true, but only a caller that states it would rather have no answer than a cut one.
        """
        return any(document.get(key) for key in ("background", "store", "previous_response_id", "conversation"))

    @staticmethod
    def follows(document: Document) -> str | None:
        earlier = document.get("previous_response_id") or document.get("conversation")
        return short_name(earlier.get("id") if isinstance(earlier, dict) else earlier) or None

    @property
    def can_cap(self) -> bool:
        # A background response is written after its call has returned, on nobody's clock.
        return super().can_cap and not self.document.get("background")

    @property
    def can_assemble(self) -> bool:
        # The server does not store a response that was cut, so its id would lead nowhere.
        extras = any(self.document.get(key) for key in ("include", "enable_response_messages"))
        return super().can_assemble and not self.keeps_state(self.document) and not extras

    def _refers_to_text(self) -> bool:
        # A stored response must say what its caller was told.
        return super()._refers_to_text() or self.keeps_state(self.document) or bool(self.document.get("include"))

    @property
    def asks_beyond_text(self) -> str | None:
        return "include" if "logprobs" in str(self.document.get("include")) else super().asks_beyond_text

    def texts_in(self, document: Document) -> Iterator[Text]:
        response = document if "output" in document and "type" not in document else document.get("response")
        return super().texts_in(
            {key: response.get(key) for key in _WRITTEN} if isinstance(response, dict) else document
        )

    def continued(self, text: str) -> Document | None:
        # vLLM goes on from a last message that has this status.
        begun = {"id": self._new_id("msg_"), "type": "message", "role": "assistant", "status": "in_progress"}
        asked = self.document.get("input")
        listed = {"input": [{"role": "user", "content": asked}]} if isinstance(asked, str) else {}
        return with_last_message(self.document | listed, "input", begun | {"content": [text_part(text)]})

    def with_instruction(self, text: str) -> Document | None:
        document = self.document
        return with_suffix(document, "input", f"\n\n{text}") or with_user_text(document, "input", text, "input_text")

    def _thinking_fields(self, limit: ThinkingLimit, tokens: int) -> Document | None:
        return None if limit == "budget" else TEMPLATE_WITHOUT_THINKING | {"reasoning": {"effort": limit}}

    def _is_structured(self) -> bool:
        return super()._is_structured() or self._asks_for_json(self._format_in("text"))

    def as_stopped_at_limit(self, raw_answer: bytes, answer: Answer | None) -> bytes:
        says_completed = answer is not None and not answer.hit_limit
        return dump((parse(raw_answer) or {}) | AT_THE_LIMIT) if says_completed else raw_answer

    def new_answer(self) -> Answer:
        return ResponsesAnswer(self, self._prompt_tokens_guess)

    def compose(self, text: str, reason: StopReason = "stop") -> Document:
        message = {"id": self._new_id("msg_"), "type": "message", "role": "assistant", "status": "completed"}
        return {
            "id": self._new_id("resp_"),
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            **STATUSES[reason],
            "output": [message | {"content": [text_part(text)]}],
            "parallel_tool_calls": False,
            "tool_choice": "none",
            "tools": [],
            "usage": usage_of(0, 0),
            **NOT_STORED,
        }

    def events_of(self, whole: Document) -> list[Document]:
        opening: Document = whole | {"status": "in_progress", "output": [], "usage": None}
        events: list[Document] = [{"type": f"response.{at}", "response": opening} for at in ("created", "in_progress")]
        for index, item in enumerate(whole["output"]):
            is_message = item["type"] == "message"
            begun = item | {"content": [], "status": "in_progress"} if is_message else item
            events.append({"type": "response.output_item.added", "output_index": index, "item": begun})
            for part_index, part in enumerate(item["content"] if is_message else []):
                if "text" in part:
                    place, text = place_of(item, index, part_index), part["text"]
                    events.append({"type": "response.content_part.added", **place, "part": part | {"text": ""}})
                    events.append({"type": "response.output_text.delta", **place, "delta": text, "logprobs": []})
                    events += part_endings(place, part)
            events.append({"type": "response.output_item.done", "output_index": index, "item": item})
        terminal = "response.incomplete" if whole.get("status") == "incomplete" else "response.completed"
        return numbered([*events, {"type": terminal, "response": whole}], 0)
