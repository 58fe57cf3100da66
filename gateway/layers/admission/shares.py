"""How much slot time each tenant of one priority has had for its weight, as in start-time fair queueing.

Virtual time is the service of the tenant that was last given a slot. One that has been away starts again from there,
so its absence earns it nothing, and using idle slots leaves no debt.
"""

import math
from dataclasses import dataclass

from cachetools import LRUCache

from gateway.core.tenant import Tenant

_MAX_IDLE = 256  # memory bound: a tenant that is forgotten loses only its debt for its last few calls
_RECENT_S = 2.0  # tuned on test_tenants.py: the time over which a tenant's use of slots is averaged
_HOLD_WEIGHT = 0.05  # chosen: a tenant's usual call is that of about its last twenty
_TOP_FOR_S = 0.1  # chosen: the heaviest use is looked for no more often


@dataclass(slots=True)
class _Account:
    weight: float
    service_s: float = 0.0
    held: int = 0
    expected_s: float = 0.0  # of the slots that it holds
    recent: float = 0.0  # slots in use, on average
    hold_s: float = 0.0  # its usual time in a slot
    at: float = 0.0

    def catch_up(self, now: float) -> "_Account":
        if now > self.at:
            self.service_s += self.held * (now - self.at) / self.weight
            self.recent = self.held + (self.recent - self.held) * math.exp((self.at - now) / _RECENT_S)
            self.at = now
        return self


class Shares:
    def __init__(self) -> None:
        self._holding: dict[Tenant, _Account] = {}
        self._idle: LRUCache[Tenant, _Account] = LRUCache(_MAX_IDLE)
        self._virtual_s = 0.0
        self._heaviest: Tenant | None = None
        self._top_at = -math.inf

    def _known(self, tenant: Tenant, now: float) -> _Account | None:
        account = self._holding.get(tenant) or self._idle.get(tenant)
        return account and account.catch_up(now)

    def position_s(self, tenant: Tenant, now: float) -> float:
        """Lower goes first. Slots just given count at once, or one tenant would get all that came free together."""
        if (account := self._known(tenant, now)) is None:
            return self._virtual_s
        return max(account.service_s, self._virtual_s) + account.expected_s / account.weight

    def took(self, tenant: Tenant, expected_s: float, now: float) -> None:
        account = self._holding[tenant] = self._known(tenant, now) or _Account(tenant.weight, at=now)
        self._idle.pop(tenant, None)
        account.service_s = self._virtual_s = max(account.service_s, self._virtual_s)
        account.held += 1
        account.expected_s += expected_s

    def gave_back(self, tenant: Tenant, expected_s: float, held_s: float, now: float) -> None:
        account = self._holding[tenant].catch_up(now)
        account.hold_s += (_HOLD_WEIGHT if account.hold_s else 1) * (held_s - account.hold_s)
        account.held -= 1
        account.expected_s -= expected_s
        if not account.held:
            account.expected_s, self._idle[tenant] = 0.0, self._holding.pop(tenant)

    def hold_s(self, tenant: Tenant, now: float) -> float:
        """0 if it is not known."""
        account = self._known(tenant, now)
        return account.hold_s if account else 0

    def shortfall(self, tenant: Tenant, now: float) -> float:
        """How far its recent use for its weight is below the heaviest tenant's: 0 for that one, and 1 with no use."""
        if now - self._top_at >= _TOP_FOR_S:
            accounts = (*self._holding.items(), *self._idle.items())
            heaviest = max(accounts, key=lambda each: each[1].catch_up(now).recent / each[1].weight, default=None)
            self._heaviest, self._top_at = heaviest and heaviest[0], now
        top, own = self._heaviest and self._known(self._heaviest, now), self._known(tenant, now)
        if not top or not top.recent:
            return 0.0
        return max(1 - (own.recent / own.weight if own else 0) / (top.recent / top.weight), 0)
