"""The compose file's stack with no engine: its own commands and files, with each address moved to loopback."""

import contextlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml

from gateway.lab.processes import child
from gateway.plan.loading.load import load
from tests.real.programs import ROOT, TOOLS, eventually, output_of, server, valkey
from tests.support.dashboards import BOARDS, panels
from tests.support.ports import free_port

RECORDED = Path(__file__).parents[1] / "recorded"


@pytest.fixture(scope="module")
def services():
    environment = {"STORE_URL": "valkey://valkey:6379"}
    whole = output_of(TOOLS / "docker-compose", "--profile", "*", "config", "--format", "json", env=environment)
    return json.loads(whole)["services"]


def on_this_machine(service, text):
    """A path in the service's container, as the file that is mounted there."""
    for volume in service.get("volumes", []):
        if volume["type"] == "bind" and volume["target"] in text:
            return text.replace(volume["target"], volume["source"])
    return text


def port_after(flag, service):
    return int(service["command"][service["command"].index(flag) + 1])


def own_command(service):
    """Later options override earlier ones, so the ports are appended."""
    return [on_this_machine(service, word).replace("0.0.0.0", "127.0.0.1") for word in service["command"]]


@contextlib.contextmanager
def replaying(recording):
    """Serves a real server's /metrics. Its counters grow, as though the same requests came again and again."""
    text, scrapes = recording.read_text(), itertools.count(1)
    gauges = set(re.findall(r"^# TYPE (\S+) gauge$", text, re.MULTILINE))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            times = next(scrapes)

            def grown(sample):
                return sample[0] if sample[1] in gauges else f"{sample[1]}{sample[2]} {float(sample[3]) * times}"

            self.send_response(200)
            self.end_headers()
            self.wfile.write(re.sub(r"^([\w:]+)(\{.*\}) (\S+)$", grown, text, flags=re.MULTILINE).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as replay:
        threading.Thread(target=replay.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{replay.server_port}"
        replay.shutdown()


@pytest.fixture(scope="module")
def stack(services, tmp_path_factory):
    folder, addresses = tmp_path_factory.mktemp("compose"), {}

    def moved(text):
        return re.sub(r"\b[a-z-]+:\d+\b", lambda address: addresses[address[0]], text)

    with contextlib.ExitStack() as cleanup:

        def start(name, *more):
            environment = {key: moved(value) for key, value in services[name].get("environment", {}).items()}
            command = [*map(moved, own_command(services[name])), *more]
            return cleanup.enter_context(child(folder / f"{name}.out", *command, environment=environment))

        addresses["jaeger:4318"] = f"127.0.0.1:{free_port()}"  # absent, as in the stack without the traces profile
        store = cleanup.enter_context(valkey(tmp_path_factory.mktemp("valkey"), *services["valkey"]["command"][1:]))
        addresses["valkey:6379"] = f"127.0.0.1:{store.port}"
        urls = start("mock", "--port", 0).server_urls().values()
        ports = enumerate(urls, port_after("--port", services["mock"]))
        addresses |= {f"mock:{port}": url.removeprefix("http://") for port, url in ports}
        urls = start("gateway", "--port", 0, "--admin-port", 0).gateway_urls()
        for flag, url in zip(("--port", "--admin-port"), urls, strict=True):
            addresses[f"gateway:{port_after(flag, services['gateway'])}"] = url.removeprefix("http://")
        start("traffic").wait_for("Sending")

        settings = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())
        settings["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        settings["rule_files"] = [str(ROOT / "deploy/prometheus" / name) for name in settings["rule_files"]]
        for job in settings["scrape_configs"]:
            for group in job.get("static_configs", []):
                group["targets"] = list(map(moved, group["targets"]))
            if job.pop("dns_sd_configs", None) and job.pop("relabel_configs"):
                job["static_configs"] = [
                    {"targets": [cleanup.enter_context(replaying(each)) for each in RECORDED.iterdir()]}
                ]
        (folder / "prometheus.yml").write_text(json.dumps(settings))
        flags = dict(flag.split("=") for flag in services["prometheus"]["command"])
        flags |= {"--config.file": folder / "prometheus.yml", "--storage.tsdb.path": folder / "data"}
        flags["--web.listen-address"] = "127.0.0.1:{port}"
        command = [TOOLS / "prometheus", *(f"{flag}={value}" for flag, value in flags.items())]
        prometheus = cleanup.enter_context(server(folder, "/-/ready", command))
        yield SimpleNamespace(admin_url=urls[1], prometheus_url=prometheus.url)


def asked(stack, route, **parameters):
    answer = httpx.get(f"{stack.prometheus_url}/api/v1/{route}", params=parameters, trust_env=False, timeout=60).json()
    assert answer["status"] == "success", (parameters, answer)
    return answer["data"]


def filled_in(query, variables):
    return re.sub(r"\$(\w+)", lambda name: (variables | {"__rate_interval": "1m"})[name[1]], query)


def has_data(stack, query):
    return any(series["value"][1] != "NaN" for series in asked(stack, "query", query=query)["result"])


def offered(stack, variable, variables):
    series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled_in(variable["query"], variables)).groups()
    return asked(stack, f"label/{label}/values", **{"match[]": series})


@pytest.mark.parametrize("models", [("smol", "slow"), ("simulated", "intent")], ids=["recorded", "simulated"])
@pytest.mark.parametrize("board", BOARDS, ids=lambda board: board["uid"])
def test_every_variable_and_every_panels_every_query_returns_data(stack, board, models):
    variables = {"pipeline": "chat", "stage": "generation", "vllm_model": models[0], "triton_model": models[1]}
    for variable in board["templating"]["list"][1:]:
        eventually(lambda each=variable: variables[each["name"]] not in offered(stack, each, variables))
        if variable["name"] == "stage" and variable["multi"]:
            variables["stage"] = variable["allValue"]
    queries = [
        (panel["title"], filled_in(each["expr"], variables)) for panel in panels(board) for each in panel["targets"]
    ]
    # One stage of the demo is batched, and another generates.
    queries = [
        (title, query.replace("generation", "safety") if "batch_size" in query else query) for title, query in queries
    ]
    eventually(lambda: [(title, query) for title, query in queries if not has_data(stack, query)])


def test_every_target_is_up_and_every_rule_runs_on_what_the_gateway_really_exports(stack):
    eventually(lambda: [each for each in asked(stack, "targets")["activeTargets"] if each["health"] != "up"])

    def rules():
        return [rule for group in asked(stack, "rules")["groups"] for rule in group["rules"]]

    eventually(lambda: [rule for rule in rules() if rule["health"] != "ok"])
    used = {name for rule in rules() for name in re.findall(r"(?<![\w:])(?:gateway_|vllm:)\w+", rule["query"])}
    assert len(used) > 15
    eventually(lambda: used - set(asked(stack, "label/__name__/values")))


def test_exemplars_reach_prometheus(stack):
    eventually(lambda: not asked(stack, "query_exemplars", query="gateway_pipeline_duration_seconds_bucket"))
    series, *_ = asked(stack, "query_exemplars", query="gateway_pipeline_duration_seconds_bucket")
    source = yaml.safe_load((ROOT / "deploy/grafana/datasources/prometheus.yml").read_text())["datasources"][0]
    assert list(series["exemplars"][0]["labels"]) == [source["jsonData"]["exemplarTraceIdDestinations"][0]["name"]]


def test_promtool_accepts_the_metrics_and_the_configuration(stack):
    eventually(lambda: not has_data(stack, "gateway_time_per_token_seconds_count"))
    page = httpx.get(f"{stack.admin_url}/metrics", trust_env=False, timeout=60).text
    assert output_of(TOOLS / "promtool", "check", "metrics", input=page) == ""
    assert "SUCCESS" in output_of(TOOLS / "promtool", "check", "config", "deploy/prometheus/prometheus.yml")


def test_images_are_pinned_ports_are_on_loopback_and_only_the_real_profile_needs_a_gpu(services):
    for service in services.values():
        assert "build" in service or re.search(r":v?\d+\.\d+(\.\d+|-py3)$", service["image"])
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert all(Path(each["source"]).is_dir() for each in service.get("volumes", []) if each["type"] == "bind")
        assert "deploy" not in service or service["profiles"] == ["real"]


def test_grafana_is_pointed_at_the_dashboards_and_at_prometheus(services):
    grafana = services["grafana"]

    def provisioned(kind):
        (path,) = Path(on_this_machine(grafana, f"/etc/grafana/provisioning/{kind}")).iterdir()
        return yaml.safe_load(path.read_text())

    folder = on_this_machine(grafana, provisioned("dashboards")["providers"][0]["options"]["path"])
    home = on_this_machine(grafana, grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert Path(home).is_file() and Path(home).parent == Path(folder) == ROOT / "dashboards/json"
    port = services["prometheus"]["ports"][0]["target"]
    assert provisioned("datasources")["datasources"][0]["url"] == f"http://prometheus:{port}"


def test_the_real_profiles_plan_names_its_services(services):
    gateway = services["rag-gateway"]
    plan = load(Path(on_this_machine(gateway, "/etc/gateway/plan.yaml")), gateway["environment"]).plan
    hosts = {upstream.kind: httpx.URL(upstream.urls[0]).host for upstream in plan.upstreams.values()}
    assert hosts == {"openai": "vllm", "triton": "triton", "qdrant": "qdrant"}
    assert all(services[host]["profiles"] == ["real"] for host in hosts.values())
