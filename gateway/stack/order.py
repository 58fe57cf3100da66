"""The order of the layers, from the caller at the top to the transport at the bottom, with the reason for each place.

A layer is built only for the traffic named beside it, and only if the plan asks for what it does.
"""

from gateway.layers.admission.concurrency_limit import limit_concurrency
from gateway.layers.admission.orphaned_work import count_orphaned_work
from gateway.layers.admission.run_admission import admit_runs
from gateway.layers.batching.batch import batch
from gateway.layers.buffering.buffer_message import buffer_message
from gateway.layers.buffering.buffer_request import buffer_request
from gateway.layers.buffering.buffer_response import buffer_response
from gateway.layers.buffering.error_bodies import reject_error_bodies
from gateway.layers.caching.cache import cache
from gateway.layers.caching.coalesce import coalesce
from gateway.layers.deadline.budget import budget, wait_if_uncut
from gateway.layers.deadline.entry import entry
from gateway.layers.deadline.forward import forward
from gateway.layers.deadline.observe import observe
from gateway.layers.deadline.run_on import run_on
from gateway.layers.deadline.timeout import timeout
from gateway.layers.finishing.brief import ask_briefly
from gateway.layers.finishing.continuation import continue_streams
from gateway.layers.finishing.divert import divert
from gateway.layers.finishing.ending import end_readably
from gateway.layers.finishing.lengths import learn_lengths
from gateway.layers.finishing.thinking import limit_thinking
from gateway.layers.generation.assemble import assemble, await_first_token
from gateway.layers.generation.cap import cap
from gateway.layers.generation.cut import cut
from gateway.layers.generation.decode import decode
from gateway.layers.generation.detect_events import detect_events
from gateway.layers.generation.encode import encode
from gateway.layers.generation.last_tool_call import drop_tools, last_call
from gateway.layers.generation.mark_capped import mark_capped
from gateway.layers.generation.mark_edited import mark_edited
from gateway.layers.generation.measure import measure
from gateway.layers.guard.guard import guard
from gateway.layers.guard.look_ahead import show_to_guard
from gateway.layers.guard.unreadable import refuse_unreadable
from gateway.layers.resilience.breaker import breaker
from gateway.layers.resilience.fallback import fallback
from gateway.layers.resilience.hedge import hedge
from gateway.layers.resilience.retry import retry
from gateway.layers.routing.address import address
from gateway.layers.routing.balance import balance, least_requests
from gateway.layers.routing.dispatch import dispatch, keep_models_loaded
from gateway.layers.routing.model import rename_model
from gateway.layers.routing.model_union import list_all_models
from gateway.layers.routing.redirects import redirects
from gateway.layers.routing.shards import shards
from gateway.layers.routing.stored_state import find_stored_response, follow_stored_response
from gateway.layers.site import Order, Traffic

ENFORCED, OBSERVED, SIDE, HEALTH = Traffic
WORK = ENFORCED | OBSERVED
ALL = WORK | SIDE | HEALTH

PER_STAGE: Order = (
    (redirects, WORK),  # outermost, so that it sees every reply, a side call's too
    (dispatch, WORK),  # before any clock starts: it refuses operator routes, and splits off the side calls
    (entry, WORK),  # on an entry route, in place of the next: it starts the run that the stages will join
    (budget, WORK),  # everything below works to the deadline that it sets
    (buffer_request, WORK | SIDE),  # under the deadline; above the fallbacks, which need the body to shape an answer
    (buffer_message, WORK | SIDE),  # the same for gRPC
    (wait_if_uncut, ENFORCED),  # needs the body; above all else that works to the deadline
    (keep_models_loaded, WORK),  # needs the body; above the fallbacks, which would hide its refusal
    (refuse_unreadable, ENFORCED | SIDE),  # the same; a side call could fetch a stored answer past the guard
    (admit_runs, ENFORCED),  # above the fallbacks, which would let a refused run go on
    (observe, OBSERVED),  # where the fallbacks would be, to record what they would have done
    (encode, ENFORCED),  # above all that reads events: only here does a failure become bytes
    (guard, ENFORCED),  # above every source of text, the cache too
    (cache, ENFORCED),  # above every edit, so that its key is the request as the caller made it
    (last_call, ENFORCED),  # above the fallbacks, so that no upstream starts a late tool call
    (fallback, ENFORCED),  # catches every failure below; forks into one route for each upstream
)

PER_ROUTE: Order = (
    (follow_stored_response, ENFORCED),  # below the fallbacks, so that a follow-up still has the local ones
    (coalesce, ENFORCED),  # below the fallbacks, so that each waiter keeps its own deadline and its own way out
    (rename_model, ENFORCED | SIDE),  # each route may name its own model
    (find_stored_response, SIDE),  # above the shards, since it may have to ask a fallback upstream
    (shards, WORK | SIDE),  # forks into one replica set for each shard, so that only a straggler is hedged
)

PER_REPLICA_SET: Order = (
    (breaker, ENFORCED),  # refuses before a call queues, and hears one signal for each, after retries and hedges
    (batch, ENFORCED),  # above the limit, so that a batch takes one slot
    (limit_concurrency, ENFORCED),  # above retries and hedges, so that a call queues once
    (retry, ENFORCED),  # above the hedge, so that it starts only when both copies have failed
    (hedge, ENFORCED),  # above the balancer, so that the copy reaches another replica
    (end_readably, ENFORCED),  # above `assemble`, to see whole bodies too; below the fallbacks, for what is too short
    (drop_tools, ENFORCED),  # above the next, which is where a late tool call shows
    (assemble, ENFORCED),  # below retries and fallbacks: until it returns, a broken stream can still be replaced
    (show_to_guard, ENFORCED),  # below `assemble`, to see the text that it holds back
    (cut, ENFORCED),  # above the balancer, so that it ends the answer whichever replica is writing it
    (continue_streams, ENFORCED),  # below the cut, which ends a stream only if no replica can go on with it
    (balance, ENFORCED),  # everything below is one attempt on one replica
    (list_all_models, SIDE),  # above the balancer, which would ask only one replica
    (least_requests, OBSERVED | SIDE),  # in place of the balancer, for calls that must teach it nothing
    (divert, ENFORCED),  # judges the replica that was chosen, before the call adds to its load
    (address, ALL),  # with no wait since the choice of a replica, so that it counts that replica's load from the start
    (learn_lengths, ENFORCED),  # above the edits, so that it files an answer under the request that the caller made
    (ask_briefly, ENFORCED),  # below `divert`: a whole answer from another model is better than a brief one
    (limit_thinking, ENFORCED),  # above the cap, which leaves room for a thinking budget
    (cap, ENFORCED),  # below the balancer: the cap comes from the chosen replica's pace
    (await_first_token, ENFORCED),  # below the cap, which takes its edits back if an error comes first
    (mark_capped, ENFORCED),  # low, so that no other step sees an unmarked ending
    (mark_edited, ENFORCED),  # below the last, which adds to its mark
    (decode, ENFORCED),  # from here down, a stream is bytes
    (measure, OBSERVED),  # in place of the generation steps above: the same decoder, on a copy of the bytes
    (count_orphaned_work, ENFORCED),  # above the timeout, whose work it is that a server may go on with
    (reject_error_bodies, WORK),  # needs the whole body
    (buffer_response, ALL),  # above the timeout, so that a 200 followed by a stall is still a failure
    (timeout, ENFORCED | SIDE | HEALTH),  # low: further out it would look like the caller leaving, and forbid a cut
    (detect_events, WORK),  # below the timeout, since it may wait for the first bytes
    (run_on, ENFORCED),  # below the timeout and every wait for a body, so that only a silent server is waited for
    (forward, ENFORCED),  # last, so that the time that it states is as fresh as can be
)

ORDER: Order = (*PER_STAGE, *PER_ROUTE, *PER_REPLICA_SET)
