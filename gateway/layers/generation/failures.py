"""The ways in which an attempt's answer can be of no use, although the upstream gave it."""

from gateway.core.failures import TimedOut, UpstreamFailed
from gateway.core.reply import Reply


class NotUnderstood(UpstreamFailed):
    """What the gateway would make of it might differ from the server's own unstreamed answer."""

    def __init__(self, why: str, second_best: Reply | None = None, *, is_habit: bool = True) -> None:
        """`second_best` has all of the text, and is for the caller if asking again fails."""
        super().__init__("upstream_invalid", f"The upstream's answer cannot be used: {why}.")
        self.second_best, self.is_habit = second_best, is_habit


class CalledATool(Exception):
    """Although `tool_choice` was `none`."""


def no_text_within_cap(cap: int) -> TimedOut:
    return TimedOut("no_answer_text", f"The {cap} tokens that had time held no answer text, only reasoning.")
