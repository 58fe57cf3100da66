"""Keys, certificates and the stages' own ports."""

import asyncio
import ssl

import httpx
import pytest
import trustme

from gateway.server.keys import exposure
from tests.support.loopback import running, until
from tests.support.ports import free_port
from tests.support.rig import Rig, one_stage
from tests.support.upstreams import answers

AUTH = {"auth": {"keys": ["k-one", "k-two"]}}


@pytest.mark.parametrize(("key", "status"), [("k-one", 200), ("k-two", 200), (None, 401), ("", 401), ("k-on", 401)])
async def test_a_caller_needs_a_key_which_goes_no_further(key, status):
    rig = Rig(one_stage("openai", 100) | AUTH, answers())
    got = await rig.call("/p/s/v1/embeddings", {}, headers={"x-gateway-key": key})
    assert got.status == status and b"k-on" not in got.body + b"".join(rig.log.raw)
    assert [seen.header("x-gateway-key") for seen in rig.seen] == [None] * (status == 200)
    assert status == 200 or ("X-Gateway-Key" in got.json["error"]["message"] and got.header("www-authenticate"))
    assert rig.metric("unauthorized_calls_total") == (status == 401)


@pytest.mark.parametrize(("opened", "entry_status"), [([], 401), (["ports"], 401), (["entry"], 200)])
async def test_only_what_the_plan_opens_needs_no_key_and_no_name_is_given_away(opened, entry_status):
    rig = Rig(one_stage("http", 100, pipeline={"entry": "u"}) | {"auth": {"keys": "k", "open": opened}}, answers())
    paths = ("/p/entry/x", "/p/s/x", "/p/unknown", "/unknown/entry", "/")
    assert [(await rig.call(path)).status for path in paths] == [entry_status, 401, 401, 401, 401]
    assert entry_status == 401 or (await rig.call("/p/entry/../s/x")).status == 403


@pytest.mark.parametrize(
    ("host", "guards", "warns"), [("0.0.0.0", {}, True), ("::", {}, True), ("::1", {}, False), ("0.0.0.0", AUTH, False)]
)
async def test_listening_beyond_loopback_with_no_keys_gets_a_warning(host, guards, warns):
    assert bool(exposure(Rig(one_stage("http", 100) | guards, answers()).stacks.plan, host)) is warns


@pytest.mark.sockets
@pytest.mark.parametrize(("opened", "status"), [([], 401), (["ports"], 200)])
async def test_a_stages_own_port_has_no_prefix(opened, status):
    port = free_port()
    async with running(
        one_stage("http", 30_000, port=port) | {"auth": {"keys": "k", "open": opened}}, answers()
    ) as rig:
        client = await rig.connect(port)
        assert (await client.call("GET /p/s/a%2Fb?c=d", "X-Gateway-Key: k")).outcome == "ok"
        assert (rig.seen[0].target, rig.log.of("call")[0]["stage"]) == ("/p/s/a%2Fb?c=d", "s")
        assert (await client.call("GET /")).status == status


def trusting(authority):
    context = ssl.create_default_context()
    authority.configure_trust(context)
    return context


@pytest.mark.sockets
async def test_the_listener_speaks_tls_and_takes_up_a_renewed_certificate(tmp_path):
    old, new = trustme.CA(), trustme.CA()
    old.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    plan = one_stage("http", 30_000) | {"tls": {"cert": "own.pem"}}
    async with running(plan, answers(), path=tmp_path / "plan.yaml") as rig:
        before = await rig.connect(ssl=trusting(old))
        new.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
        await until(lambda: rig.log.of("plan"))
        for client in (before, await rig.connect(ssl=trusting(new))):
            assert (await client.call("GET /p/s/x")).status == 200
        with pytest.raises(ssl.SSLCertVerificationError):
            await rig.connect(ssl=trusting(old))


@pytest.mark.sockets
@pytest.mark.parametrize(
    ("name", "url", "tls", "words"),
    [
        ("127.0.0.1", "http://u", {"ca": "ca.pem", "cert": "own.pem"}, None),
        ("localhost", "dns+https://localhost:{port}", {"ca": "ca.pem", "cert": "own.pem"}, None),
        ("other.test", "http://u", {"ca": "ca.pem", "cert": "own.pem"}, "certificate was refused: IP address mismatch"),
        ("127.0.0.1", "http://u", {"cert": "own.pem"}, "certificate was refused: self-signed"),
        ("127.0.0.1", "http://u", {"ca": "ca.pem"}, "upstream"),
    ],
)
async def test_an_upstream_with_a_private_authority_that_wants_a_client_certificate(tmp_path, name, url, tls, words):
    authority, demanding = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("gateway.test").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    authority.issue_cert(name).configure_cert(demanding)
    authority.configure_trust(demanding)
    demanding.verify_mode = ssl.CERT_REQUIRED
    plan = one_stage("http", 30_000, upstream={"urls": url, "tls": tls})
    async with running(plan, answers(), path=tmp_path / "plan.yaml", tls=demanding) as rig:
        async with httpx.AsyncClient(trust_env=False) as admin:
            while "127.0.0.1" not in (await admin.get(f"{rig.admin_url}/status")).text:  # until it is resolved
                pass
        got = await (await rig.connect()).call("GET /p/s/x")
        if words is None:
            assert got.status == 200 and rig.seen[0].header("host").startswith(name)
        else:
            assert got.status == 502 and words in got.json["detail"] and not rig.seen


@pytest.mark.sockets
async def test_an_idle_tls_connection_does_not_hold_up_a_stop(tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    plan = one_stage("http", 30_000) | {"tls": {"cert": "own.pem"}}
    async with running(plan, answers(), path=tmp_path / "plan.yaml") as rig:
        client = await rig.connect(ssl=trusting(authority))
        assert (await client.call("GET /p/s/x")).status == 200
        client.writer.transport.pause_reading()  # as a pooled connection, which nobody reads
        rig.stop()
        await asyncio.wait_for(asyncio.shield(rig.serving), 20)
