"""Requests to `/v1/chat/completions` and `/v1/completions`."""

import re
from typing import ClassVar

from gateway.core.bodies.body import Document, Unparsed, present
from gateway.protocols.generation.answer import Answer, StopReason, whole_number
from gateway.protocols.generation.edits import TEMPLATE_WITHOUT_THINKING, ThinkingLimit, with_suffix
from gateway.protocols.generation.request import IMPLIED, Generation
from gateway.protocols.openai.chat_answer import MAX_CHOICES, ONLY_IN_CHUNKS, ChoicesAnswer

_MISCOUNT = 8  # chosen: how many tokens a server's count may be over a limit that it did obey
_LIST_OF_PROMPTS = re.compile(rb'\s*\[\s*["\[]')


class Chat(Generation):
    # `max_tokens` is the one to add: Ollama ignores `max_completion_tokens`, and vLLM `n_predict`.
    limit_keys: ClassVar[tuple[str, ...]] = ("n_predict", "max_completion_tokens", "max_tokens")
    delta_keys = ("delta", "text")
    is_chat: ClassVar[bool] = True

    @property
    def _choices(self) -> int:
        return min(max(whole_number(self.document.get("n")) or 1, 1) * self._prompts, MAX_CHOICES)

    @property
    def _prompts(self) -> int:
        return 1

    @property
    def _wants_usage(self) -> bool:
        options = self.document.get("stream_options")
        return not self.streamed or (isinstance(options, dict) and bool(options.get("include_usage")))

    def ignored_limits(self, tokens: int, cap: int | None) -> set[str]:
        sent = (cap and self.capped(cap)) or self.document
        stated = present({key: sent.get(key) for key in self.limit_keys}) or present({IMPLIED: self.default_limit})
        # A count may be a little over a limit that was read, and `best_of` and beams multiply it.
        is_past_all = all(0 < (whole_number(limit) or 0) < tokens - _MISCOUNT for limit in stated.values())
        return set(stated) if is_past_all and self.can_store_stream and "max_tokens" not in stated else set()

    def streaming(self, document: Document) -> Document:
        # The running counts give a cut answer its true usage.
        return document | {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}

    def continued(self, text: str) -> Document | None:
        # vLLM needs both flags, SGLang the first, and llama-server takes them. Ollama goes by the model's template.
        document = super().continued(text)
        return document and document | {"continue_final_message": True, "add_generation_prompt": False}

    def _thinking_fields(self, limit: ThinkingLimit, tokens: int) -> Document | None:
        if limit != "budget":
            return TEMPLATE_WITHOUT_THINKING | {"reasoning_effort": limit}
        # Each of vLLM, llama-server (old and new) and SGLang reads its own field, and ignores the others.
        keys = "thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"
        return dict.fromkeys(keys, tokens) | {"custom_params": {"thinking_budget": tokens}}

    def new_answer(self) -> Answer:
        return ChoicesAnswer(self._choices, self._prompt_tokens_guess, chat=self.is_chat, wants_usage=self._wants_usage)

    def compose(self, text: str, reason: StopReason = "stop") -> Document:
        part = {"message": {"role": "assistant", "content": text}} if self.is_chat else {"text": text}
        return {
            "id": self._new_id("chatcmpl-" if self.is_chat else "cmpl-"),
            "object": "chat.completion" if self.is_chat else "text_completion",
            "created": self.created,
            "model": self.model,
            "choices": [{"index": i, **part, "logprobs": None, "finish_reason": reason} for i in range(self._choices)],
            "usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0},
        }

    def events_of(self, whole: Document) -> list[Document]:
        head = {key: value for key, value in whole.items() if key not in ONLY_IN_CHUNKS}
        head["object"] = "chat.completion.chunk" if self.is_chat else "text_completion"
        events = [{**head, "choices": [_as_delta(choice)]} for choice in whole["choices"]]
        if self._wants_usage and whole.get("usage"):
            events.append({**head, "choices": [], "usage": whole["usage"]})
        return events


def _as_delta(choice: Document) -> Document:
    part = {"index": 0, "finish_reason": "stop", **choice}
    if "message" in part:
        delta = part["delta"] = present(part.pop("message"))
        if "tool_calls" in delta:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
    return part


class Completions(Chat):
    default_limit = 16
    is_chat = False
    always_continues = True

    @property
    def _prompts(self) -> int:
        # A list of integers is one tokenised prompt.
        prompt = self.document.get("prompt")
        if isinstance(prompt, Unparsed):
            return prompt.items if _LIST_OF_PROMPTS.match(bytes(prompt.text[:256])) else 1
        return len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1

    @property
    def can_assemble(self) -> bool:
        # With a limit of 0 the call scores or caches its prompt, and there is nothing to cut.
        return super().can_assemble and self.own_limit != 0

    def continued(self, text: str) -> Document | None:
        return with_suffix(self.document, "prompt", text)

    def _thinking_fields(self, limit: ThinkingLimit, tokens: int) -> Document | None:
        return None  # the caller has applied the template itself
