"""Tries a failed call again, but only while that is safe, can still finish and adds little load."""

import asyncio
import contextlib
import math
from email.utils import parsedate_to_datetime
from random import Random

import tenacity

from gateway.core.call import LEAST_USEFUL_S, Call, Service
from gateway.core.clock import now, unix_time
from gateway.core.failures import Failure, Fault, UpstreamFailed
from gateway.core.http import headers as h
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply
from gateway.forecast.forecast import Forecast
from gateway.layers.resilience.retry_budget import RetryBudget

# Envoy's back-off.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.025, 0.25
_STALLS = ("first_token_exceeded", "idle_exceeded")
_NOT_IMPLEMENTED = 501


def retry(inner: Service, attempts: int, budget: RetryBudget, forecast: Forecast, rng: Random) -> Service:
    # tenacity's own rules read the system's clock and the global generator, so they are replaced.
    async def retried(call: Call) -> Reply:
        if not call.repeatable:
            return await inner(call)
        budget.saw_call(now())
        current = call

        async def attempt() -> Reply:
            reply = await inner(current)
            if reply.status == 429 and reply.stream is None:
                raise UpstreamFailed("upstream_busy", "The upstream answered 429.", answer=reply)
            return reply

        def pause_s(state: tenacity.RetryCallState) -> float:
            longest_s = min(_FIRST_PAUSE_S * 2 ** (state.attempt_number - 1), _LONGEST_PAUSE_S)
            return max(rng.uniform(0, min(longest_s, call.trace.allowance_s / 10)), _asked_pause_s(_failure(state)))

        def gives_up(state: tenacity.RetryCallState) -> bool:
            nonlocal current
            if state.attempt_number >= attempts:
                return True
            left_s = call.deadline_at - now() - state.upcoming_sleep
            if left_s < max(forecast.need_s(call) or 0, LEAST_USEFUL_S):
                call.trace.decide(
                    "no_retry", f"after a pause of {state.upcoming_sleep * 1000:.0f} ms it could not finish"
                )
                return True
            if not budget.spend(now()):
                call.trace.decide("no_retry", "the retry budget is spent")
                return True
            call.trace.decide("retry", f"{_failure(state).cause} Pausing {state.upcoming_sleep * 1000:.0f} ms.")
            call.branch.on_relapse()
            current = call._replace(branch=call.branch.as_role("retry"))
            return False

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_may_pass), wait=pause_s, stop=gives_up, reraise=True
        )
        try:
            return await retrying(attempt)
        except UpstreamFailed as failure:
            if failure.code == "upstream_busy" and failure.answer is not None:
                return failure.answer  # a 4xx is the upstream's own answer
            raise
        except asyncio.CancelledError as error:
            error.__traceback__ = None  # tenacity's frame keeps it, which is a cycle
            raise
        finally:
            retrying.iter_state.actions.clear()  # they point back at it, and the cycle would keep the whole call

    return retried


def _may_pass(error: BaseException) -> bool:
    """Named positively, since tenacity also catches a cancellation."""
    if not isinstance(error, Failure) or error.fault is not Fault.UPSTREAM:
        return False
    return error.code in _STALLS or (error.outcome is Outcome.ERROR and error.status != _NOT_IMPLEMENTED)


def _failure(state: tenacity.RetryCallState) -> Failure:
    failure = state.outcome and state.outcome.exception()
    assert isinstance(failure, Failure)
    return failure


def _asked_pause_s(failure: Failure) -> float:
    """`Retry-After`, in seconds or as a date."""
    value = h.first(failure.answer.headers, b"retry-after") if failure.answer else None
    if value is not None:
        with contextlib.suppress(ValueError):
            return seconds if math.isfinite(seconds := float(value)) else 0.0
        with contextlib.suppress(ValueError, OverflowError):
            return parsedate_to_datetime(value.decode("latin-1")).timestamp() - unix_time()
    return 0.0
