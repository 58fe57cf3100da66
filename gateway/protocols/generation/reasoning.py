"""Tells an answer from the reasoning before it, where a server leaves both in one text."""

import re

_ANALYSIS_CHANNEL, _FINAL_CHANNEL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
# What opens a part that is not the answer, and what closes it.
_THOUGHTS = {
    "<think>": "</think>",  # Qwen3, DeepSeek, GLM, Kimi, MiniMax
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
}
_MARKERS = _THOUGHTS | {
    "<|START_RESPONSE|>": "",
    # gpt-oss. Its closer is also other models' end of text, so it means nothing by itself.
    _ANALYSIS_CHANNEL: "<|end|>",
    _FINAL_CHANNEL: "",
    "<|start|>assistant": "",
}
_CLOSERS = {opener: re.compile(re.escape(closer)) for opener, closer in _MARKERS.items()}
# After a backtick, it is being written about.
_ANY_CLOSER = re.compile("(?<!`)(?:{})".format("|".join(map(re.escape, [*_THOUGHTS.values(), _FINAL_CHANNEL]))))
_ANY_OPENER = re.compile("|".join(map(re.escape, [*_THOUGHTS, _ANALYSIS_CHANNEL])))
_KEPT = max(map(len, _MARKERS))  # enough to find a marker that is split across pieces


def answer_start(text: str) -> int:
    """Return where the answer begins in a text that may have its reasoning in front."""
    found = _ANY_CLOSER.search(text)
    return found.end() if found else 0


class ReasoningFilter:
    """Follows one text as it grows. `starts_inside` is for a prompt template that has opened the thought itself."""

    __slots__ = ("_closer", "_has_thought", "_rest", "closed_without_opening", "has_answer")

    def __init__(self, *, starts_inside: bool) -> None:
        self._closer = _ANY_CLOSER if starts_inside else None
        self._rest = ""
        self._has_thought = self.has_answer = self.closed_without_opening = False

    def feed(self, piece: str) -> None:
        text = self._rest + piece
        if self._closer is None and not self._has_thought and (">" in piece or "]" in piece):
            # A text that has an opener anywhere, if only quoted, explains its own closer.
            self._has_thought = _ANY_OPENER.search(text) is not None or text.lstrip().startswith(tuple(_MARKERS))
            if not self._has_thought and _ANY_CLOSER.search(text):
                self.has_answer, self._closer = False, _ANY_CLOSER  # all so far was thought after all
        while not self.has_answer:
            if self._closer is not None:
                if (found := self._closer.search(text)) is None:
                    break
                self.closed_without_opening |= self._closer is _ANY_CLOSER
                self._closer, self._has_thought, text = None, True, text[found.end() :]
            text = text.lstrip()
            if opener := next((each for each in _MARKERS if text.startswith(each)), None):
                self._closer, text = _CLOSERS[opener], text[len(opener) :]
            elif any(each.startswith(text) for each in _MARKERS):
                break
            else:
                self.has_answer = True
        self._rest = text[-_KEPT:]
