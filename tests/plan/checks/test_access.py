import pytest
import trustme

from gateway.plan.loading.load import load
from gateway.plan.problems import PlanError

SECRET = "sk-very-secret-value"
PLAN = """\
upstreams:
  u: {kind: http, urls: "https://u", UPSTREAM}
pipelines:
  p:
    budget_ms: 100
    PIPELINE
    stages: [{name: s, upstream: u, budget_ms: 50, port: 9000}, {name: t, upstream: u, budget_ms: 50, STAGE}]
"""


@pytest.fixture
def read(tmp_path):
    def read(top="", upstream="", pipeline="", stage=""):
        text = PLAN.replace("UPSTREAM", upstream).replace("PIPELINE", pipeline).replace("STAGE", stage) + top
        (tmp_path / "plan.yaml").write_text(text)
        return load(tmp_path / "plan.yaml", {"KEY": SECRET, "EMPTY": ""})

    authority = trustme.CA()
    authority.issue_cert("a.test").cert_chain_pems[0].write_to_path(tmp_path / "a.crt")
    authority.issue_cert("b.test").private_key_pem.write_to_path(tmp_path / "b.key")
    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_secret_comes_from_a_file_beside_the_plan_however_that_was_saved(read, tmp_path, encoding):
    (tmp_path / "key.txt").write_bytes(f"{SECRET}\r\n".encode(encoding))
    loaded = read(upstream='headers: {Authorization: "Bearer ${file:key.txt}"}')
    assert loaded.plan.upstreams["u"].headers == {"Authorization": f"Bearer {SECRET}"}
    assert loaded.files == [tmp_path / "key.txt"]


@pytest.mark.parametrize(
    ("typed", "address"),
    [
        ("valkey://v:6379", "v:6379"),
        ("REDIS://user:${KEY}@v/3", "v"),
        ("v:6379", "v:6379"),
        ('{url: "rediss://v", password: "${KEY}"}', "v"),
        ("${EMPTY}", None),
        ('{url: "${EMPTY}", gateways: 2}', None),
        ("${UNSET:-}", None),
    ],
)
def test_a_store_is_a_url_or_a_block(read, typed, address):
    plan = read(f"store: {typed}").plan
    assert (plan.store and plan.store.address) == address and SECRET not in repr(plan)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"top": "auth:"}, "`keys` is missing"),
        ({"top": "tls:"}, "`cert` is missing"),
        ({"top": 'auth: {keys: ["${EMPTY}"]}'}, "holds no key"),
        ({"top": f"auth: {SECRET}"}, "Write it like {keys"),
        ({"top": f"auth: {{{SECRET}}}"}, "Use one of: keys, api_key, open"),
        ({"top": f"auth: {{keys: {{{SECRET}}}}}"}, "`key` is missing"),
        ({"top": f"auth: {{keys: k, open: {SECRET}}}"}, "entry, ports or both"),
        ({"top": "auth: {key: k}"}, "Did you mean 'keys'"),
        ({"top": f"store: http://:{SECRET}@v"}, "not the URL of a Valkey"),
        ({"top": f"store: redis://:{SECRET}/x@v"}, "under `password`"),
        ({"top": "tls: {cert: none.crt}"}, "none.crt cannot be read: No such file"),
        ({"top": "tls: {cert: a.crt}"}, "holds no private key. Give the key's file"),
        ({"top": "tls: {cert: b.key, key: a.crt}"}, "Swap"),
        ({"top": "auth: {keys: $GATEWAY_KEY}"}, "the name of a key"),
        ({"top": "store: true"}, "not the URL"),
        ({"top": "store: valkey://a..b"}, "not the URL"),
        ({"top": f"auth: {{keys: [*{SECRET}]}}"}, "quotes"),
        ({"top": f"auth: {{keys: [!{SECRET} ]}}"}, "quotes"),
        ({"upstream": f"headers: {{Authorization:{SECRET}}}"}, "under `headers`"),
        ({"upstream": f"headers: {{Authorization Bearer {SECRET}}}"}, "under `headers`"),
        ({"pipeline": "correlate: true"}, "not a header name"),
        ({"pipeline": "entry: http://app"}, "under `upstreams`"),
        ({"top": "tls: {cert: a.crt, key: b.key}"}, "is not that of"),
        ({"top": 'tls: {cert: "${file:a.crt}", key: "${file:b.key}"}'}, "The file cannot be read"),
        ({"top": "tls: {cert: a.crt, ca: a.crt}"}, "does not check"),
        ({"upstream": "tls: {ca: b.key}"}, "holds no certificate"),
        ({"upstream": "tls: {key: b.key}"}, "no certificate"),
        ({"upstream": 'headers: {a: "${file:none}"}'}, "none cannot be read"),
        ({"stage": 'idle_ms: "${KEY}"'}, r"is '\${KEY}', which is not a time"),
        ({"stage": "port: 9000"}, "already that of stage p/s"),
        ({"pipeline": "entry: app"}, "no upstream 'app'"),
        ({"pipeline": "correlate: Authorization"}, "credentials"),
        ({"pipeline": "correlate: two words"}, "not a header name"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is(read, parts, words):
    with pytest.raises(PlanError, match=words) as raised:
        read(**parts)
    assert SECRET not in str(raised.value) and "BEGIN EC" not in str(raised.value)


def test_a_comment_among_keys_is_no_key(read, tmp_path):
    (tmp_path / "keys").write_text("# old, team a\none, two # team b\n\n  #three\n")
    assert read('auth: {keys: "${file:keys}"}').plan.auth.keys_ == ["one", "two"]
