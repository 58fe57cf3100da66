import pytest

from tests.support.rig import Rig, one_stage


@pytest.mark.parametrize(
    ("url", "location", "expected"),
    [
        ("http://u:8000", "http://u:8000/v1/models?a=%20", "/p/s/v1/models?a=%20"),
        ("http://u:8000", "/docs", "/p/s/docs"),
        ("http://u:8000/v1", "http://u:8000/v1/models", "/p/s/v1/models"),
        ("http://u/team/v1", "HTTP://U:80/team/v1/models", "/p/s/v1/models"),
        ("https://u", "http://u", "/p/s/"),
        ("http://u", "//u//elsewhere.example", "/p/s/elsewhere.example"),
        ("http://u/team", "http://u/login", "http://u/login"),
        ("http://u:8000", "http://u:9000/x", "http://u:9000/x"),
        ("http://u", "//elsewhere.example/x", "//elsewhere.example/x"),
        ("http://u", "next", "next"),
        ("http://u", "https://u/x", "https://u/x"),
        ("http://u", "/p/s/docs/", "/p/s/docs/"),
    ],
)
@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_a_redirect_to_the_upstreams_own_address_stays_on_the_gateway(url, location, expected, method):
    async def handler(seen):
        seen.send(b"", 307, location=location)

    rig = Rig(one_stage("openai", 100, upstream={"urls": url}), handler)
    assert (await rig.call("/p/s/v1/embeddings/", method=method)).header("location") == expected
