"""Mistakes and warnings about the ways in and out: entry routes, ports, keys and certificates."""

from collections.abc import Iterator

from gateway.plan.problems import Finding, Location, Mistake, suggest
from gateway.plan.schema.access import ClientTls, ListenerTls
from gateway.plan.schema.plan import Plan


def certificates(plan: Plan) -> dict[Location, ClientTls | ListenerTls]:
    blocks: dict[Location, ClientTls | ListenerTls | None] = {("tls",): plan.tls}
    blocks["store", "tls"] = plan.store.tls if plan.store else None
    blocks |= {("upstreams", name, "tls"): upstream.tls for name, upstream in plan.upstreams.items()}
    return {at: block for at, block in blocks.items() if block is not None}


def mistakes(plan: Plan) -> Iterator[Finding]:
    yield from _teams(plan)
    taken: dict[int, str] = {}
    for name, pipeline in plan.pipelines.items():
        at: Location = ("pipelines", name, "entry")
        if pipeline.entry is not None and pipeline.entry not in plan.upstreams:
            is_url = ":" in pipeline.entry
            fix = "List it under `upstreams`, and give its name." if is_url else suggest(pipeline.entry, plan.upstreams)
            yield Finding(at, f"There is no upstream {pipeline.entry!r}.", fix)
        elif pipeline.entry is not None and plan.upstreams[pipeline.entry].shards:
            yield Finding(at, f"The application, {pipeline.entry!r}, cannot have shards.", "List it under `urls`.")
        for position, stage in enumerate(pipeline.stages):
            if stage.port in taken:
                cause = f"Port {stage.port} is already that of stage {taken[stage.port]}."
                yield Finding(("pipelines", name, "stages", position, "port"), cause, "Choose another.")
            elif stage.port is not None:
                taken[stage.port] = f"{name}/{stage.name}"


def _teams(plan: Plan) -> Iterator[Finding]:
    for name, team in (plan.auth.teams if plan.auth else {}).items():
        at = ("auth", "keys", name)
        for position, pipeline in enumerate(team.pipelines or []):
            if pipeline not in plan.pipelines:
                cause = f"There is no pipeline {pipeline[:80]!r}."
                yield Finding((*at, "pipelines", position), cause, suggest(pipeline, plan.pipelines))


def shared_keys(plan: Plan) -> Iterator[Finding]:
    holders: dict[str, str] = {}
    for name, team in (plan.auth.teams if plan.auth else {}).items():
        if others := {holders.setdefault(key, name) for key in team.key} - {name}:
            yield Finding(
                ("auth", "keys", name), f"{name!r} has the same key as {min(others)!r}.", "Give each its own."
            )


def unreadable(plan: Plan) -> Iterator[Finding]:
    for at, block in certificates(plan).items():
        try:
            block.context, block.pems  # noqa: B018 (they read the files, and are kept)
        except Mistake as mistake:
            yield Finding(at, mistake.cause, mistake.fix)


def warnings(plan: Plan) -> Iterator[Finding]:
    for name, upstream in plan.upstreams.items():
        if upstream.tls and not any("https://" in url for url in upstream.all_urls + upstream.grpc_urls):
            cause = f"`tls` has no effect on upstream {name!r}: none of its URLs is https."
            yield Finding(("upstreams", name, "tls"), cause, "Write https://.")
        if upstream.pass_headers and not upstream.has_credentials:
            cause = f"`pass_headers` has no effect on upstream {name!r}: with no key in `headers`, it gets them all."
            yield Finding(("upstreams", name, "pass_headers"), cause, "Remove it.")
    if plan.store and plan.store.tls and not plan.store.uses_tls:
        yield Finding(("store", "tls"), "`tls` has no effect on the store: its URL is plain.", "Write valkeys://.")
    if "trusted_proxies" in plan.model_fields_set and not any(each.entry for each in plan.pipelines.values()):
        yield Finding(("trusted_proxies",), "`trusted_proxies` has no effect: no pipeline has an entry.", "Remove it.")
    for name, pipeline in plan.pipelines.items():
        if plan.auth is not None and not plan.auth.open:
            if plan.auth.key_for(name) is None:
                yield Finding(("pipelines", name), f"No key may call {name!r}.", "List it under a key's `pipelines`.")
            if pipeline.tenant is not None and "" not in plan.auth.teams:
                cause = "`tenant` has no effect: every caller has a named key, which is its tenant."
                yield Finding(("pipelines", name, "tenant"), cause, "Remove it.")
        if pipeline.entry is None:
            continue
        limited = plan.upstreams[pipeline.entry]
        called = [each for stage in pipeline.stages for each in stage.upstreams]
        shares_pool = limited.pool is not None and any(plan.upstreams[each].pool == limited.pool for each in called)
        if shares_pool or (limited.has_limit and pipeline.entry in called):
            cause = f"The application of {name!r} shares a limit with its own stages, which would wait for its slots."
            yield Finding(("pipelines", name, "entry"), cause, "Give it an upstream and a limit of its own.")
