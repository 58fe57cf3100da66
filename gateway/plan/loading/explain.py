"""Translates pydantic's errors into messages for someone editing a plan."""

import re
from collections.abc import Callable, Iterator

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gateway.plan.problems import Finding, Location, Mistake, suggest
from gateway.plan.schema import access, capacity, guard, mechanisms, pipeline, plan, targets, upstream
from gateway.plan.schema.block import Block

_BLOCKS: dict[str, type[Block]] = {
    "": plan.Plan,
    "limits": plan.Limits,
    "store": access.Store,
    "auth": access.Auth,
    "keys": access.Team,
    "cors": access.Cors,
    "upstreams": upstream.Upstream,
    "tls": access.ClientTls,
    "shards": capacity.Shard,
    "merge": capacity.Merge,
    "pools": capacity.Pool,
    "pipelines": pipeline.Pipeline,
    "targets": targets.Targets,
    "stages": pipeline.Stage,
    "health": mechanisms.Health,
    "warm_up": mechanisms.WarmUp,
    "tokens": mechanisms.Tokens,
    "finish": mechanisms.Finish,
    "guard": guard.Guard,
    "hedge": mechanisms.Hedge,
    "retry": mechanisms.Retry,
    "breaker": mechanisms.Breaker,
    "cache": mechanisms.Cache,
    "batch": capacity.Batch,
    "fallback": mechanisms.BlockStep,
    "static": mechanisms.Static,
}
_EXPECTED = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "string": "a single piece of text",
    "list": "a list, with `- ` before each item",
    "dict": "a mapping of `key: value` lines",
    "model": "a mapping of `key: value` lines",
}
_EXAMPLES = {
    "static": '{static: {text: "..."}}',
    "targets": "{p50_ms: 1500, p99_ms: 3000}",
    "health": "{path: /healthz}",
    "warm_up": "[{path: /v1/models}]",
    "tokens": "{ms_per_token: 20}",
    "finish": '{} or {notice: " [shortened]"}',
    "hedge": "{} or {after_ms: 50}",
    "retry": "{attempts: 3}",
    "breaker": "{open_s: 10}",
    "batch": "{window_ms: 5, max_size: 32}",
    "merge": "{list: results, score: score}",
    "shards": "[{urls: [http://a]}, {urls: [http://b]}]",
    "cache": "{ttl_s: 60}",
    "auth": '{keys: ["${GATEWAY_KEY}"]}',
    "cors": "{origins: [https://app.example.com]}",
    "tls": "{cert: tls.crt, key: tls.key}",
}
_OTHER_WORDS = {"timeout": "budget_ms", "timeout_ms": "budget_ms", "type": "kind", "base_url": "urls"}


def explain(error: ValidationError, unknown_key: Callable[[Location, str], Finding] | None = None) -> Iterator[Finding]:
    """Yield a finding for each validation error. `unknown_key` explains unknown keys in a file that is not a plan."""
    findings = [(details, _finding(details, unknown_key or _unknown_key)) for details in error.errors()]
    # A misspelt key is also a missing one, but it is one mistake.
    suggested = {
        (found.location[:-1], found.fix) for details, found in findings if details["type"] == "extra_forbidden"
    }
    for details, found in findings:
        *parent, key = details["loc"] or [""]
        if details["type"] != "missing" or (tuple(parent), f"Did you mean {key!r}?") not in suggested:
            yield found


def _finding(details: ErrorDetails, unknown_key: Callable[[Location, str], Finding]) -> Finding:
    location, kind = tuple(details["loc"]), details["type"]
    key = next((step for step in reversed(location) if isinstance(step, str)), "plan")
    subject = "The name" if key == "[key]" else f"`{key}`"
    if "headers" in location[2:-1]:  # with a slip in the spacing, the key holds the secret
        subject = "A key under `headers`" if key == "[key]" else "A value under `headers`"
    if location[:2] == ("auth", "keys") and key == "[key]":  # it may be a misplaced secret
        return Finding(location, "A name under `keys` is not valid.", "Use up to 64 letters, digits, '-', '_' and '.'.")

    if isinstance(mistake := details.get("ctx", {}).get("error"), Mistake):
        return Finding(location, f"{subject} {mistake.cause}", mistake.fix)
    if kind == "extra_forbidden":
        return unknown_key(location, key)
    if kind == "missing":
        return Finding(location, f"{subject} is missing.", "Add it to the block that starts here.")
    if kind == "literal_error" and location[0] == "auth":
        return Finding(location, f"{subject} has a value that is not known.", "Use entry, ports or both.")
    if kind == "literal_error":
        given, choices = str(details["input"])[:40], re.findall(r"'(\w+)'", details["ctx"]["expected"])
        fix = "vLLM and llama-server are 'openai'." if given in ("vllm", "llama") else suggest(given, choices)
        return Finding(location, f"{subject} cannot be {given!r}.", fix)
    if kind == "string_too_short":
        return Finding(location, f"{subject} is empty.", "Give it some text, or remove it.")
    if kind == "too_short":
        return Finding(location, f"{subject} is empty.", "Give it at least one entry.")
    if key in _EXAMPLES and kind == "model_type":
        return Finding(
            location, f"{subject} is a block of keys, not a single value.", f"Write it like {_EXAMPLES[key]}."
        )
    if expected := _EXPECTED.get(kind.partition("_")[0]):
        return Finding(location, f"{subject} has the wrong kind of value.", f"Make it {expected}.")
    return Finding(location, f"{subject} is out of range.", details["msg"].replace("Input", "It") + ".")


def _unknown_key(location: Location, key: str) -> Finding:
    known = _block_at(location[:-1]).keys()
    if location[0] in ("auth", "store"):  # it may be a misplaced secret
        return Finding(location, f"A key under `{location[0]}` is not known.", suggest(key, known))
    if location == ("tls", "ca"):
        return Finding(location, "The gateway does not check its callers' certificates.", "Remove `ca`; use `auth`.")
    cause = f"The key {key[:80]!r} is not known here."
    if re.fullmatch(r"\d{3}(ms)?", key):
        return Finding(location, cause, "Inside braces a comma ends a value: write 2000, not 2,000.")
    if location[-2:-1] == ("static",) and not key.isidentifier():
        return Finding(location, cause, "Inside braces a comma ends a value: put the text in quotes.")
    if ":" in key:
        return Finding(
            location, f"The key {key.partition(':')[0]!r} runs into its value.", "Put a space after the colon."
        )
    if location[-2:-1] == ("targets",):  # the nearest percentile is no substitute for the one that was meant
        return Finding(location, cause, f"The targets are {', '.join(known)}.")
    homes = [name or "the top level" for name, block in _BLOCKS.items() if key in block.keys()]  # noqa: SIM118
    if (in_seconds := re.sub("(_ms)?$", "_s", key, count=1)) in known:
        return Finding(location, cause, f"Did you mean {in_seconds!r}? It is in seconds.")
    if homes and f"{key}s" not in known:
        return Finding(location, cause, f"It belongs under {' or '.join(homes)}: check the indentation.")
    return Finding(location, cause, suggest(_OTHER_WORDS.get(key, key), known))


def _block_at(location: Location) -> type[Block]:
    if location in (("tls",), ("store", "tls")):
        return access.ListenerTls if len(location) == 1 else access.ClientTls
    if location[:2] == ("auth", "keys"):
        return access.Team
    if location[2:3] == ("stages",) and location[-1] == "targets":
        return targets.Percentiles
    # The second step is a name of the user's choosing, which might be `stages`.
    keys = [step for step in (*location[:1], *location[2:]) if isinstance(step, str)]
    return _BLOCKS[keys[-1] if keys else ""]
