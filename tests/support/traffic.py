"""Seeded traffic and seeded upstreams for tests under virtual time."""

from collections import Counter
from random import Random

from gateway.lab.traffic import bursty_arrivals, open_loop
from tests.support.upstreams import answers

TWO = {"urls": ["http://a", "http://b"]}
THREE = {"urls": ["http://a", "http://b", "http://c"]}


async def poisson(rate, seconds, call, seed=1):
    """`call` gets each call's number."""
    return await open_loop(bursty_arrivals(rate, seconds, 1, Random(seed)), lambda number, _: call(number))


def taking(draw_ms, body=None):
    return lambda seen: answers(body, after=max(draw_ms(), 0))(seen)


def host(seen):
    return seen.url.split("/")[2]


def by_host(**handlers):
    return lambda seen: handlers[host(seen)](seen)


def hosts(seen_list):
    return Counter(host(seen) for seen in seen_list if seen.request.method == "POST")


def p99(results):
    return sorted(got.took for got in results)[int(0.99 * len(results))]


def with_spare(plan, **spare):
    plan["upstreams"]["spare"] = {"kind": plan["upstreams"]["u"]["kind"], "urls": ["http://spare"], **spare}
    return plan
