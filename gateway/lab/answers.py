"""What a simulated LLM writes: sentences, lists and code, with one word for each token."""

import re
from random import Random

_OPENING = "This answer comes from a simulated server."
_SENTENCES = (
    "Your order left our warehouse on Monday.",
    "The parcel should reach you within three working days.",
    "Order 1234 came to $1,250.50, with delivery included.",
    "Someone must sign for it at the door.",
    "If nobody is home, the driver will try again the next morning.",
    "You can change the address until it is out for delivery.",
    "We will send a message when it is close.",
    "Returns are free for 30 days.",
    "A refund goes back to the card that you paid with.",
)
_BLOCKS = (
    "To follow it:\n\n1. Open your account.\n2. Choose the order.\n3. Select **Track parcel**.",
    "Have these ready:\n\n- Your order number.\n- The delivery postcode.\n- A photo of the label.",
    "You can also ask from code:\n\n```python\norder = shop.find(1234)\nif order.is_sent:\n    print(order.due)\n```",
)
# One of each length, so that an answer of any length ends at a full stop.
_CLOSINGS = (
    "Thanks.",
    "Thank you.",
    "Thanks for waiting.",
    "Thank you for waiting.",
    "We hope that this helps.",
    "Write again if anything is unclear.",
    "Please write again if anything is unclear.",
    "Please write to us if anything is unclear.",
    "Please write to us again if anything is unclear.",
    "Please write to us again if anything is still unclear.",
    "Please write to us again if any of this is unclear.",
    "Please write to us again if any of this is still unclear.",
)
_BLOCK_SHARE = 0.25  # chosen: about half of the answers of usual length then have a list or code


def compose(length: int, rng: Random) -> list[str]:
    """Return the tokens of a whole answer of exactly this length."""
    tokens: list[str] = []
    part, gap = _OPENING, ""
    while (left := length - len(tokens)) > 0:
        if len(part.split()) <= left:
            is_block = part in _BLOCKS
            tokens += _tokens(("\n\n" if is_block else gap) + part)
            gap = "\n\n" if is_block else " "
        elif left <= len(_CLOSINGS):
            tokens += _tokens(gap + _CLOSINGS[left - 1])
        choices = _BLOCKS if rng.random() < _BLOCK_SHARE else _SENTENCES
        part = rng.choice([each for each in choices if each != part])
    return tokens


def _tokens(text: str) -> list[str]:
    return re.findall(r"\s*\S+", text)
