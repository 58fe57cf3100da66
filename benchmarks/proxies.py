"""The gateway and its peers, each with one worker on one core."""

import contextlib
import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.programs import SERVERS, Program, free_port, python, running

Document = dict[str, Any]

# It would otherwise fetch these at start-up.
_LITELLM_LISTS = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr crit;
events { worker_connections 8192; }
http {
  access_log off; keepalive_requests 1000000; client_max_body_size 0; client_body_buffer_size 1m;
  client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
  proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
  %s
  server { listen 127.0.0.1:%d backlog=4096; %s }
}
"""


class Proxy(NamedTuple):
    name: str
    port: int
    program: Program | None = None
    prefix: str = ""
    key: str = "none"
    admin_port: int = 0
    log: Path | None = None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def cpu_s(self) -> float:
        return self.program.cpu_s() if self.program else 0


@contextlib.contextmanager
def _file(name: str, text: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / name).write_text(text)
        yield path


@contextlib.contextmanager
def instant_upstream() -> Iterator[Proxy]:
    with running(python("benchmarks.instant", port := free_port()), port):
        yield Proxy("direct", port)


def plan_for(upstream: Proxy, budget_ms: float, stages: int = 1, **keys: object) -> Document:
    """Pipeline `p`, with stages s, s1, s2 and so on."""
    listed = [{"name": f"s{n or ''}", "upstream": "u", "budget_ms": budget_ms, **keys} for n in range(stages)]
    return {
        "upstreams": {"u": {"kind": "openai", "urls": upstream.url}},
        "pipelines": {"p": {"budget_ms": budget_ms * stages, "stages": listed}},
    }


@contextlib.contextmanager
def gateway(
    plan: Document, *, name: str = "gateway", wrapper: tuple[object, ...] = (), environment: Document | None = None
) -> Iterator[Proxy]:
    """With its metrics and its log on, as always."""
    port, admin_port = free_port(), free_port()
    with _file("plan.yaml", json.dumps(plan)) as path:
        log = path.with_name("waterfall.jsonl")
        options = "--port", port, "--admin-port", admin_port, "--log-file", log, "--stop-delay-s", 0
        command = [*wrapper, *python("gateway", "serve", path, *options)]
        with running(command, port, cores="proxy", environment=environment) as program:
            yield Proxy(name, port, program, "/p/s", admin_port=admin_port, log=log)


@contextlib.contextmanager
def plain_timer(upstream: Proxy, limit_ms: float) -> Iterator[Proxy]:
    command = python("benchmarks.plain_timer", port := free_port(), upstream.port, limit_ms)
    with running(command, port, cores="proxy") as program:
        yield Proxy("a plain timer", port, program)


def nginx(routes: dict[str, tuple[list[str], str]], locations: str = "") -> AbstractContextManager[Proxy]:
    """For each prefix: what follows `server` for each server, and its location's settings. Pools are u0, u1..."""
    pools = ""
    for number, (prefix, (servers, settings)) in enumerate(routes.items()):
        listed = "".join(f"server {each.removeprefix('http://')}; " for each in servers)
        pools += f"upstream u{number} {{ least_conn; {listed} keepalive 256; keepalive_timeout 4s; }}\n"
        locations += f"location {prefix}/ {{ proxy_pass http://u{number}/; {settings} }}\n"
    return _nginx(pools, locations)


def nginx_for_grpc(upstream: Proxy) -> AbstractContextManager[Proxy]:
    pool = f"upstream u {{ server 127.0.0.1:{upstream.port}; keepalive 256; keepalive_requests 1000000; }}"
    return _nginx(pool, "http2 on; location / { grpc_pass grpc://u; }")


@contextlib.contextmanager
def _nginx(pools: str, locations: str) -> Iterator[Proxy]:
    port = free_port()
    user = "" if os.getuid() else "user root;"  # its default names a group that Debian lacks
    with _file("nginx.conf", user + _NGINX % (pools, port, locations)) as path:
        command: list[object] = [SERVERS / "fleet/bin/nginx", "-e", "stderr", "-p", path.parent, "-c", path]
        with running(command, port, cores="proxy") as program:
            yield Proxy("nginx", port, program)


@contextlib.contextmanager
def vllm_router(*upstreams: Proxy, policy: str = "round_robin") -> Iterator[Proxy]:
    port = free_port()
    command: list[object] = [SERVERS / "router/bin/vllm-router", "--host", "127.0.0.1", "--port", port]
    command += ["--worker-urls", *(each.url for each in upstreams), "--policy", policy, "--log-level", "warning"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    with running(command, port, cores="proxy") as program:
        yield Proxy("vllm-router", port, program)


@contextlib.contextmanager
def litellm(deployments: list[tuple[str, str, Document]], **router_settings: object) -> Iterator[Proxy]:
    """Each deployment has the model's name, its server's URL and its own settings."""
    models = [
        {"model_name": name, "litellm_params": {"model": "openai/m", "api_base": f"{url}/v1", "api_key": "none", **own}}
        for name, url, own in deployments
    ]
    config = {"model_list": models, "router_settings": {"num_retries": 0, **router_settings}}
    config["general_settings"] = {"forward_client_headers_to_llm_api": True}  # simulated luck follows X-Request-Id
    port, key = free_port(), f"sk-{secrets.token_hex(32)}"
    environment = {f"LITELLM_LOCAL_{each}": "True" for each in _LITELLM_LISTS}
    environment |= {"LITELLM_MASTER_KEY": key, "LITELLM_LOG": "ERROR"}
    with _file("litellm.yaml", json.dumps(config | {"litellm_settings": {"telemetry": False}})) as path:
        command: list[object] = [SERVERS / "litellm/bin/litellm", "--config", path, "--host", "127.0.0.1"]
        command += ["--port", port, "--num_workers", 1, "--telemetry", "False"]
        with running(command, port, cores="proxy", environment=environment) as program:
            yield Proxy("LiteLLM", port, program, key=key)
