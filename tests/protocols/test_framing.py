import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.core.failures import UpstreamFailed
from gateway.protocols.framing import SSE, Splitter

TEXTS = st.text(st.sampled_from("a :{é日\u2028\u0085🙂"), min_size=1).map(str.encode)


@given(st.lists(TEXTS, min_size=1), st.sampled_from([b"\n", b"\r\n", b"\r"]), st.booleans(), st.data())
def test_events_survive_any_line_end_and_any_split(texts, line_end, has_bom, data):
    raw = b"\xef\xbb\xbf" * has_bom + b"".join(b"data: " + text + line_end * 2 for text in texts)
    cuts = sorted(data.draw(st.sets(st.integers(0, len(raw)))))
    splitter = Splitter(SSE)
    pieces = [raw[start:end] for start, end in zip([0, *cuts], [*cuts, len(raw)], strict=True)]
    assert [SSE.data_of(event) for piece in pieces for event in splitter.feed(piece)] == texts


@pytest.mark.parametrize(
    ("event", "data"),
    [
        (b"data:a", b"a"),
        (b"data:  a", b" a"),
        (b"event: x\ndata: a\ndata: b", b"a\nb"),
        (b": ping", None),
        (b"id: 1", None),
    ],
)
def test_fields_are_read_as_the_standard_says(event, data):
    assert SSE.data_of(event) == data


def test_an_endless_event_is_refused():
    splitter = Splitter(SSE)
    with pytest.raises(UpstreamFailed, match="8 MB"):
        _ = [splitter.feed(b"x" * (1 << 20)) for _ in range(9)]
