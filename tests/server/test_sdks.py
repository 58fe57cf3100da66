"""The official SDKs read what the gateway itself writes: cuts, stand-ins and errors."""

import anthropic
import openai
import pytest

from tests.support.loopback import running
from tests.support.rig import one_stage
from tests.support.upstreams import CHAT, breaks, hangs, recording, streams

pytestmark = pytest.mark.sockets

SORRY = one_stage("openai", 50_000, fallback=[{"static": {"text": "Sorry."}}])
CUTS = one_stage("openai", 50_000, idle_ms=200)
MESSAGE = CHAT | {"max_tokens": 50}


def clients(rig):
    return (
        openai.AsyncOpenAI(base_url=f"{rig.url}/p/s/v1", api_key="none"),
        anthropic.AsyncAnthropic(base_url=f"{rig.url}/p/s", api_key="none"),
    )


def beginning(server, then):
    """A real server's stream, up to and including its first word."""

    def handler(peer):
        name = {"completions": "chat"}.get(name := peer.target.rpartition("/")[2], name)
        events = recording(server, name)[3]
        count = next(position for position, event in enumerate(events) if b'"The"' in event) + 1
        return streams(b"".join(events[:count]), gap=0, then=then)(peer)

    return handler


async def test_a_timeout_is_not_retried_and_names_the_stage():
    async with running(one_stage("openai", 200), hangs) as rig:
        gpt, claude = clients(rig)
        with pytest.raises(openai.InternalServerError, match="p/s") as raised:
            await gpt.chat.completions.create(**CHAT)
        with pytest.raises(anthropic.APIStatusError, match="p/s"):
            await claude.messages.create(**MESSAGE)
    assert raised.value.code in ("deadline_exceeded", "no_time_left") and len(rig.log.of("call")) == 2


async def test_a_static_text_reads_as_an_answer_on_every_api():
    async with running(SORRY, breaks) as rig:
        gpt, claude = clients(rig)
        texts = [
            (await gpt.chat.completions.create(**CHAT)).choices[0].message.content,
            (await gpt.completions.create(model="m", prompt="a")).choices[0].text,
            (await gpt.responses.create(model="m", input="a")).output_text,
            (await claude.messages.create(**MESSAGE)).content[0].text,
        ]
        async with gpt.chat.completions.stream(**CHAT) as stream:
            texts.append((await stream.get_final_completion()).choices[0].message.content)
        async with gpt.responses.stream(model="m", input="a") as stream:
            texts.append((await stream.get_final_response()).output_text)
        async with claude.messages.stream(**MESSAGE) as stream:
            texts.append(await stream.get_final_text())
    assert texts == ["Sorry."] * 7


@pytest.mark.parametrize("server", ["vllm", "llama-server"])
async def test_a_cut_stream_reads_as_one_that_reached_its_limit(server):
    async with running(CUTS, beginning(server, hangs)) as rig:
        gpt, claude = clients(rig)
        chunks = [chunk async for chunk in await gpt.chat.completions.create(**CHAT, stream=True)]
        events = [event async for event in await gpt.responses.create(model="m", input="a", stream=True)]
        async with claude.messages.stream(**MESSAGE) as stream:
            message = await stream.get_final_message()
    assert chunks[-1].choices[0].finish_reason == "length"
    assert (events[-1].response.incomplete_details.reason, events[-1].response.output_text) == (
        "max_output_tokens",
        "The",
    )
    assert (message.stop_reason, message.content[0].text) == ("max_tokens", "The")


async def test_a_broken_stream_raises_on_every_api():
    async with running(one_stage("openai", 50_000), beginning("vllm", then=breaks)) as rig:
        gpt, claude = (client.with_options(max_retries=0) for client in clients(rig))
        for start, error in (
            (lambda: gpt.chat.completions.create(**CHAT, stream=True), openai.APIError),
            (lambda: gpt.responses.create(model="m", input="a", stream=True), openai.APIError),
            (lambda: claude.messages.create(**MESSAGE, stream=True), anthropic.APIStatusError),
        ):
            with pytest.raises(error, match="broke off"):
                _ = [event async for event in await start()]
