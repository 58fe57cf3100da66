"""The vocabulary that every other package shares. docs/architecture.md has the glossary."""

from gateway.core.attempt import Attempt, AttemptRecord, Output, Replica, Traits
from gateway.core.call import Branch, Call, Service, settled, unwrap
from gateway.core.clock import now, to_ms, unix_time
from gateway.core.context import ENTRY, LEAST_USEFUL_S, Context
from gateway.core.failures import Failure, Fault, Rejected, Shed, TimedOut, Unexplained, UpstreamFailed, outcome_of
from gateway.core.outcome import UNANSWERED, Classification, Outcome
from gateway.core.priority import PRIORITIES, Priority
from gateway.core.reply import Reply, Stream, json_reply
from gateway.core.request import Request
from gateway.core.trace import Trace

# fmt: off
__all__ = [
    "ENTRY", "LEAST_USEFUL_S", "PRIORITIES", "UNANSWERED", "Attempt", "AttemptRecord", "Branch", "Call",
    "Classification", "Context", "Failure", "Fault", "Outcome", "Output", "Priority", "Rejected", "Replica", "Reply",
    "Request", "Service", "Shed", "Stream", "TimedOut", "Trace", "Traits", "Unexplained", "UpstreamFailed",
    "json_reply", "now", "outcome_of", "settled", "to_ms", "unix_time", "unwrap",
]
