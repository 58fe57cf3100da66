from hypothesis import given
from hypothesis import strategies as st
from websockets.frames import Close, Frame, Opcode

from gateway.core.failures import TimedOut
from gateway.core.http.websocket import Frames, close_frame

SIZES = st.sampled_from([0, 1, 125, 126, 127, 65_535, 65_536])


@given(st.lists(SIZES, max_size=5), st.booleans(), st.data())
def test_the_ends_of_frames_are_found_however_the_bytes_are_split(sizes, mask, data):
    frames = [Frame(Opcode.BINARY, b"\x88" * size).serialize(mask=mask) for size in sizes]
    frames.append(Frame(Opcode.CLOSE, b"ab").serialize(mask=mask))
    raw, ends = b"".join(frames), [len(b"".join(frames[:count])) for count in range(len(frames) + 1)]
    cuts = data.draw(st.sets(st.sampled_from([end + more for end in ends for more in range(-1, 15)])))
    followed, at = Frames(), 0
    for cut in sorted(cut for cut in {*cuts, len(raw)} if 0 < cut <= len(raw)):
        followed.feed(raw[at:cut])
        assert (followed.is_between_frames, followed.has_closed) == (cut in ends, cut == len(raw))
        at = cut


def test_a_long_reason_still_makes_a_valid_closing_frame():
    raw = close_frame(TimedOut("idle_exceeded", "é" * 200))
    assert raw == Frame(Opcode.CLOSE, raw[2:]).serialize(mask=False) and Close.parse(raw[2:]).code == 1011
