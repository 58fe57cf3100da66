"""A call on its way down a stack, and the one shape that every layer has: `Service`."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from gateway.core.attempt import Attempt, BranchRole
from gateway.core.clock import now, unix_time
from gateway.core.context import Context, WireProtocol
from gateway.core.failures import Failure
from gateway.core.reply import Reply
from gateway.core.request import Request
from gateway.core.trace import Trace


class Branch:
    """One path of a call down the stack. A hedge, a retry and a fallback each take their own.

    A layer that must hear of something before the reply returns subclasses it and puts itself into the chain. Each
    event passes to the parent unless it is overridden. Links point only upwards, so a chain is never a cycle.
    """

    __slots__ = ("is_overtaken", "may_divert", "parent", "role", "was_queued")

    def __init__(self, parent: "Branch | None" = None, role: BranchRole | None = None) -> None:
        self.parent = parent
        self.role: BranchRole = role or (parent.role if parent else "first")
        # A fallback chain stands ready, so a slow upstream may be passed over.
        self.may_divert: bool = parent is not None and parent.may_divert
        self.was_queued: bool = parent is not None and parent.was_queued
        self.is_overtaken = False

    def detached(self) -> "Branch":
        """A copy whose events reach nobody, for a request that is only part of a call or serves several."""
        branch = Branch(self)
        branch.parent = None
        return branch

    @property
    def was_overtaken(self) -> bool:
        """Whether it is being cancelled because a later copy won, and not because the caller left."""
        return self.is_overtaken or (self.parent is not None and self.parent.was_overtaken)

    def began(self, is_answer: bool) -> None:
        """The first token has come. If that is only reasoning, this is called again when the answer begins."""
        if self.parent is not None:
            self.parent.began(is_answer)

    def restarted(self) -> None:
        """An answer that had begun has broken, and is being tried again."""
        if self.parent is not None:
            self.parent.restarted()

    def paced(self, s_per_token: float) -> None:
        """The time per token has been measured. Only the balancer, which is nearest, listens."""

    def offer_cut(self, cut: Callable[[], bool]) -> None:
        """`cut` ends the answer early and validly, or returns False if it cannot yet."""
        if self.parent is not None:
            self.parent.offer_cut(cut)


@dataclass(slots=True, eq=False)
class Call:
    request: Request
    context: Context
    trace: Trace
    branch: Branch
    chosen: Attempt | None = None  # None until a replica has been chosen

    @classmethod
    def of_gateway(
        cls, request: Request, deadline_at: float = math.inf, wire: WireProtocol = WireProtocol.HTTP
    ) -> "Call":
        """A side call of the gateway's own, such as a health check. It is not logged."""
        context = Context(now(), unix_time(), wire=wire, is_side_call=True, is_unary=True, deadline_at=deadline_at)
        return cls(request, context, Trace(context), Branch())

    @property
    def attempt(self) -> Attempt:
        """The attempt in progress. Only the layers below the balancer have one."""
        assert self.chosen is not None
        return self.chosen

    def with_request(self, request: Request) -> "Call":
        return Call(request, self.context, self.trace, self.branch, self.chosen)

    def with_branch(self, branch: Branch) -> "Call":
        return Call(self.request, self.context, self.trace, branch, self.chosen)

    def with_attempt(self, attempt: Attempt) -> "Call":
        return Call(self.request, self.context, self.trace, self.branch, attempt)

    def with_deadline(self, deadline_at: float) -> "Call":
        """Return the call with a copy of its context, for a request whose deadline is not its call's."""
        return Call(self.request, replace(self.context, deadline_at=deadline_at), self.trace, self.branch, self.chosen)

    def begin_output(self, *, is_answer: bool = True) -> None:
        """Notes the attempt's first token or byte, and tells the layers above."""
        output = self.attempt.output
        if output.first_token_at is None or (output.is_thinking and is_answer):
            output.first_token_at, output.is_thinking = output.first_token_at or now(), not is_answer
            self.branch.began(is_answer)


Service = Callable[[Call], Awaitable[Reply]]


async def settled(service: Service, call: Call) -> Reply | Failure:
    """Returns a failure as a value, for a layer that keeps it or runs the call in a task of its own.

    The traceback is dropped: it holds the frames that keep the failure, and that cycle would keep the whole call.
    """
    try:
        return await service(call)
    except Failure as failure:
        return failure.copy()


def unwrap(result: Reply | Failure) -> Reply:
    """Returns or raises what `settled` gave. It raises a copy, so that the kept failure gains no traceback."""
    if isinstance(result, Failure):
        raise result.copy()
    return result
