"""Reads each replica's models and its own load, in the background. An answer that is nonsense tells nothing."""

import asyncio
import logging

from gateway.core import Replica, Service, now
from gateway.core.attempt import ServerLoad
from gateway.core.bodies.body import MAX_PARSED_BYTES, parse
from gateway.protocols.openai.gauges import gauges_in
from gateway.protocols.openai.model_list import names_in
from gateway.upstreams.membership import Membership
from gateway.upstreams.own_requests import ask_replica

_MODELS_EVERY_S, _MODELS_RETRY_S = 5.0, 1.0  # chosen: a new adapter is soon found, and a restarted server sooner
_LOAD_EVERY_S = 0.5  # chosen: a queue that matters lasts longer, and each reading costs the server a few ms
_LOAD_PER_REPLICA_S = 0.02  # chosen: at most 50 readings a second, however many replicas there are
_IDLE_AFTER_S, _IDLE_EVERY_S = 60.0, 2.0  # chosen: an upstream that gets no calls is read less often
_LONGEST_RETRY_S = 60.0  # chosen: for a server that has no gauges
_FRESH_INTERVALS = 3  # chosen: a reading stands in for two that are late
_TIMEOUT_S = 2.0  # as for a health check

_notices = logging.getLogger("gateway")


class MetadataReader:
    def __init__(self, send: Service, members: Membership, replica: Replica, *, reads_load: bool) -> None:
        self._send, self._members, self._replica, self._reads_load = send, members, replica, reads_load
        self.has_tried = asyncio.Event()  # set after the first reading of its models, whatever came of it

    async def run(self) -> None:
        """Until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_reading_models())
            if self._reads_load:
                tasks.create_task(self._keep_reading_load())

    async def read_models(self) -> bool:
        """Returns whether it answered. A failed reading keeps the last list, or it would get every model's calls."""
        members, replica = self._members, self._replica
        if len(members.replicas) == 1:  # there is no choice to make
            return False
        reply = await ask_replica(self._send, replica, "GET", "/v1/models", _TIMEOUT_S)
        if reply is None:
            return False
        is_listing = reply.status == 200 and len(reply.body) <= MAX_PARSED_BYTES
        if is_listing and (names := names_in(parse(reply.body))):
            did_differ = members.models_differ
            members.set_models(replica, names)
            if members.models_differ and not did_differ:
                _notices.warning("The replicas of %s differ in their models, so calls go by model.", replica.upstream)
        return reply.status < 500

    async def _keep_reading_models(self) -> None:
        while True:
            has_answered = await self.read_models()
            self.has_tried.set()
            await asyncio.sleep(_MODELS_EVERY_S if has_answered else _MODELS_RETRY_S)

    async def _keep_reading_load(self) -> None:
        replica, retry_s = self._replica, _LOAD_EVERY_S
        while True:
            own_before = replica.load
            reply = await ask_replica(self._send, replica, "GET", "/metrics", _TIMEOUT_S)
            if (gauges := gauges_in(reply.body) if reply is not None and reply.status == 200 else None) is None:
                wait_s = retry_s = min(2 * retry_s, _IDLE_EVERY_S if reply is None else _LONGEST_RETRY_S)
                replica.reported = None
            else:
                wait_s, retry_s = max(self._interval_s, gauges.least_interval_s), _LOAD_EVERY_S
                others = max(gauges.waiting + gauges.running - max(own_before, replica.load), 0)
                fresh_until = now() + _FRESH_INTERVALS * wait_s
                replica.reported = ServerLoad(gauges.waiting, gauges.running, gauges.kv_cache, others, fresh_until)
            await asyncio.sleep(wait_s)

    @property
    def _interval_s(self) -> float:
        members = self._members
        is_idle = all(now() - members.states[each].last_used_at > _IDLE_AFTER_S for each in members.replicas)
        return max(_IDLE_EVERY_S if is_idle else _LOAD_EVERY_S, _LOAD_PER_REPLICA_S * len(members.replicas))
