"""The only place that knows the store's client, which is an extra."""

from typing import Any

import valkey.asyncio
from valkey.exceptions import ValkeyError

from gateway.plan.access import Store
from gateway.store.link import Command, StoreFailed


class Valkey:
    def __init__(self, planned: Store) -> None:
        options: dict[str, Any] = {"socket_timeout": None}  # the link has its own
        if planned.password:
            options["password"] = planned.password
        if planned.uses_tls:
            options["ssl_check_hostname"] = True  # the client's default is not to
        if planned.uses_tls and (tls := planned.tls):
            options |= {"ssl_ca_certs": tls.ca, "ssl_certfile": tls.cert, "ssl_keyfile": tls.key or tls.cert}
        self._client = valkey.asyncio.Valkey.from_url(planned.url, **options)

    async def __call__(self, commands: list[Command]) -> list[Any]:
        try:
            async with self._client.pipeline(transaction=False) as pipeline:
                for command in commands:
                    pipeline.execute_command(*command)
                results: list[Any] = await pipeline.execute(raise_on_error=False)
        except (ValkeyError, OSError) as error:
            raise StoreFailed(_words(error)) from None
        # Raised by the client, the error would quote its command, and with it a stored answer.
        if refusal := next((result for result in results if isinstance(result, Exception)), None):
            raise StoreFailed(_words(refusal))
        return results

    async def aclose(self) -> None:
        await self._client.aclose()


def _words(error: Exception) -> str:
    said = str(error).partition(", with args")[0].partition("\n")[0][:200].rstrip(". ")
    return f"{said or type(error).__name__}."
