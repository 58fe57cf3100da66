"""gRPC's connections to replicas. A call waits for its own, so a failure to connect is known to have sent nothing."""

import asyncio
import ssl
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import grpc
from yarl import URL

from gateway.core import now
from gateway.core.attempt import Pems
from gateway.core.grpc import MAX_METADATA_BYTES
from gateway.transport.connector import NoConnection

KEEP_IDLE_S = 300.0  # chosen: then a replica that has left the plan is let go

_State = grpc.ChannelConnectivity
_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # as over HTTP, where the environment's proxy is ignored
    ("grpc.service_config_disable_resolution", 1),  # or a DNS record could switch retries on
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit a failed one's backoff
    ("grpc.max_metadata_size", MAX_METADATA_BYTES),
    # These find a peer that has vanished. Servers hang up on pings that are less than 5 minutes apart.
    ("grpc.keepalive_time_ms", 360_000),
    ("grpc.keepalive_timeout_ms", 10_000),  # it is also the socket's TCP_USER_TIMEOUT
)


class Target(NamedTuple):
    """Calls with the same one share a channel. Health checks have no limit on messages, and so one of their own."""

    url: str
    pems: Pems | None
    service: str | None  # names a replica that is known by its address
    host_header: bytes | None
    max_message_bytes: int


class Channel:
    def __init__(self, target: Target) -> None:
        self.channel, self.max_message_bytes = _opened(target), target.max_message_bytes
        self.calls, self.used_at = 0, now()
        self._connecting: asyncio.Task[bool] | None = None

    @property
    def is_ready(self) -> bool:
        return self.channel.get_state() is _State.READY

    async def connect(self) -> bool:
        """Calls share one attempt, which goes on if they leave."""
        if self._connecting is None or self._connecting.done():
            self._connecting = asyncio.create_task(self._connect())
        return await asyncio.shield(self._connecting)

    async def _connect(self) -> bool:
        while (state := self.channel.get_state(try_to_connect=True)) in (_State.IDLE, _State.CONNECTING):
            await self.channel.wait_for_state_change(state)
        return state is _State.READY

    def release(self) -> None:
        self.calls, self.used_at = self.calls - 1, now()

    async def close(self) -> None:
        if self._connecting is not None:
            self._connecting.cancel()
        await self.channel.close()


class Channels:
    def __init__(self) -> None:
        self._by_target: dict[Target, Channel] = {}
        self._retired: set[Channel] = set()  # until their last call has ended
        self._closing: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None

    async def take(self, target: Target) -> Channel:
        """Returns a connected channel, to be released after the call. Raises Failure."""
        if (channel := self._by_target.get(target)) is None:
            channel = self._by_target[target] = Channel(target)
            self._timer = self._timer or asyncio.get_running_loop().call_later(KEEP_IDLE_S, self._close_idle)
        channel.calls += 1
        try:
            if channel.is_ready or await channel.connect():
                return channel
        except BaseException:
            channel.release()
            raise
        channel.release()
        # The library would wait up to two minutes before it tried again.
        if self._by_target.get(target) is channel:
            self._retired.add(self._by_target.pop(target))
        self._close_retired()
        tls = " Check its certificate too." * target.url.startswith("https:")
        raise NoConnection(f"The upstream did not accept a gRPC connection.{tls}")

    async def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        await asyncio.gather(*self._closing, *(each.close() for each in (*self._by_target.values(), *self._retired)))

    def _close_retired(self) -> None:
        for channel in [each for each in self._retired if not each.calls]:
            self._retired.remove(channel)
            self._closing.add(task := asyncio.create_task(channel.close()))
            task.add_done_callback(self._closing.discard)

    def _close_idle(self) -> None:
        for target, channel in list(self._by_target.items()):
            if not channel.calls and now() - channel.used_at >= KEEP_IDLE_S:
                self._retired.add(self._by_target.pop(target))
        self._close_retired()
        self._timer = asyncio.get_running_loop().call_later(KEEP_IDLE_S, self._close_idle)


def _opened(target: Target) -> grpc.aio.Channel:
    url = URL(target.url)
    address = f"{url.host_subcomponent}:{url.port}"
    name = URL(f"//{target.service}").host_subcomponent if target.service else url.host_subcomponent
    authority = target.host_header.decode() if target.host_header else f"{name}:{url.port}"
    limit = "grpc.max_receive_message_length", target.max_message_bytes
    options = [*_OPTIONS, limit, ("grpc.default_authority", authority)]
    if url.scheme != "https":
        return grpc.aio.insecure_channel(f"dns:///{address}", options)
    options.append(("grpc.ssl_target_name_override", f"{name}:{url.port}"))
    return grpc.aio.secure_channel(f"dns:///{address}", _credentials(target.pems or Pems()), options)


@lru_cache(64)
def _credentials(pems: Pems) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(pems.ca or _system_authorities(), pems.key, pems.cert)


@cache
def _system_authorities() -> bytes | None:
    """The same as over HTTP. With None, the library trusts a list of its own."""
    file = ssl.get_default_verify_paths().cafile
    return None if file is None else Path(file).read_bytes()
