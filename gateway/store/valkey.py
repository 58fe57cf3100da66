"""The adapter for the Valkey client library, which is an optional dependency."""

import contextlib
from pathlib import Path
from typing import Any

import valkey.asyncio

from gateway.plan.schema.access import Store
from gateway.store.connection import Command, StoreFailed


class Valkey:
    def __init__(self, planned: Store) -> None:
        self._client: valkey.asyncio.Valkey | None = None
        self._made_for: object = None
        self.follow(planned)

    def follow(self, planned: Store) -> None:
        """Apply new settings. The client reconnects before its next commands if the address or a credential changed."""
        self._planned, self._wanted = planned, (planned.url, planned.password, _certificates(planned))

    async def __call__(self, commands: list[Command]) -> list[Any]:
        """Send the commands as one pipeline. One that the server refuses has a StoreFailed for its result."""
        try:
            if self._client is None or self._made_for != self._wanted:
                await self.aclose()
                self._client, self._made_for = _client_for(self._planned), self._wanted
            async with self._client.pipeline(transaction=False) as pipeline:
                for command in commands:
                    pipeline.execute_command(*command)
                # Raised by the client, a refusal would quote its command, and with it a stored answer.
                results: list[Any] = await pipeline.execute(raise_on_error=False)
        except Exception as error:  # whatever listens there may say anything
            raise StoreFailed(_words(error)) from None
        return [StoreFailed(_words(result)) if isinstance(result, Exception) else result for result in results]

    async def aclose(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            with contextlib.suppress(Exception):
                await client.aclose()


def _client_for(planned: Store) -> valkey.asyncio.Valkey:
    options: dict[str, Any] = {"socket_timeout": None}  # the link has its own
    if planned.password:
        options["password"] = planned.password
    if planned.uses_tls:
        options["ssl_check_hostname"] = True  # the client's default is not to
    if planned.uses_tls and (tls := planned.tls):
        options |= {"ssl_ca_certs": tls.ca, "ssl_certfile": tls.cert, "ssl_keyfile": tls.key or tls.cert}
    client: valkey.asyncio.Valkey = valkey.asyncio.Valkey.from_url(planned.url, **options)
    return client


def _certificates(planned: Store) -> list[bytes]:
    with contextlib.suppress(OSError):
        return [Path(file).read_bytes() for file in (planned.tls.files if planned.tls else ())]
    return []


def _words(error: Exception) -> str:
    said = str(error).partition(", with args")[0].partition("\n")[0][:200].rstrip(". ")
    return f"{said or type(error).__name__}."
