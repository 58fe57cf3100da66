"""The manifests against a real kube-apiserver. It has no nodes, so no pod runs."""

import json
import secrets
import subprocess

import httpx
import pytest
import yaml

from gateway.lab.processes import child
from tests.real.programs import INSTALLED, ROOT, TOOLS, output_of, server
from tests.support.ports import free_port

MANIFESTS = ROOT / "deploy/kubernetes"
each_variant = pytest.mark.parametrize("variant", ["sidecar", "deployment", "shared-store", "dedicated-gpu"])


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    output_of(TOOLS / "kubeadm", "init", "phase", "certs", "sa", "--cert-dir", folder)
    etcd_command = [TOOLS / "etcd", "--data-dir", folder / "etcd", f"--listen-peer-urls=http://127.0.0.1:{free_port()}"]
    etcd_command += [f"--{kind}-client-urls=http://127.0.0.1:{{port}}" for kind in ("listen", "advertise")]

    def client(port):
        trust = [f"--certificate-authority={folder}/apiserver.crt", f"--token={token}", f"--cache-dir={folder}/cache"]
        return [TOOLS / "kubectl", "--kubeconfig=/dev/null", f"--server=https://127.0.0.1:{port}", *trust]

    def is_ready(port):
        return subprocess.run([*client(port), "get", "--raw", "/readyz"], capture_output=True).returncode == 0

    with server(tmp_path_factory.mktemp("etcd"), "/health", etcd_command) as etcd:
        settings = {
            "etcd-servers": etcd.url,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": "{port}",
            "endpoint-reconciler-type": "none",
            "cert-dir": folder,
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-key-file": folder / "sa.pub",
            "service-account-signing-key-file": folder / "sa.key",
            "service-account-issuer": "https://localhost",
            "service-cluster-ip-range": "10.96.0.0/24",
        }
        command = [TOOLS / "kube-apiserver", *(f"--{name}={value}" for name, value in settings.items())]
        with server(folder, None, command, is_ready=is_ready) as api:

            def run(*arguments, **options):
                return output_of(*client(api.port), "--warnings-as-errors", *arguments, **options)

            run("apply", "-k", MANIFESTS / "cluster")
            run("create", "serviceaccount", "default", "-n", "latency-budget")  # a controller's job
            yield run


def rendered(variant, kind):
    objects = yaml.safe_load_all(output_of(TOOLS / "kubectl", "kustomize", MANIFESTS / variant))
    return [each for each in objects if each["kind"] == kind]


def pods(variant):
    return [
        {"apiVersion": "v1", "kind": "Pod", **template, "metadata": template["metadata"] | deployment["metadata"]}
        for deployment in rendered(variant, "Deployment")
        for template in [deployment["spec"]["template"]]
    ]


@each_variant
def test_the_manifests_and_their_pods_pass_a_server_side_dry_run(kubectl, variant):
    assert "created (server dry run)" in kubectl("apply", "--dry-run=server", "-k", MANIFESTS / variant)
    # Only a pod meets the priority classes, and the security profile as more than a warning.
    for pod in pods(variant):
        admitted = kubectl("apply", "--dry-run=server", "-o", "json", "-f", "-", input=json.dumps(pod))
        assert json.loads(admitted)["spec"]["priority"] >= 10_000


def test_the_namespace_refuses_a_pod_outside_the_restricted_profile(kubectl):
    (pod,) = pods("deployment")
    del pod["spec"]["securityContext"]
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        kubectl("apply", "--dry-run=server", "-f", "-", input=json.dumps(pod))


@each_variant
def test_every_selector_and_config_map_is_found(variant):
    labels = [pod["metadata"]["labels"] for pod in pods(variant)]
    selectors = [each["spec"]["selector"] for each in rendered(variant, "Service")]
    selectors += [each["spec"]["selector"]["matchLabels"] for each in rendered(variant, "PodDisruptionBudget")]
    assert all(sum(selector.items() <= each.items() for each in labels) == 1 for selector in selectors)
    maps = {each["metadata"]["name"]: each["data"] for each in rendered(variant, "ConfigMap")}
    volumes = [volume for pod in pods(variant) for volume in pod["spec"].get("volumes", [])]
    used = [volume["configMap"] for volume in volumes if "configMap" in volume]
    assert {each["name"] for each in used} == set(maps)
    assert all(item["key"] in maps[each["name"]] for each in used for item in each.get("items", []))


@pytest.mark.parametrize("variant", ["sidecar", "deployment"])
def test_the_gateways_own_arguments_start_it_and_its_probes_pass(variant, tmp_path):
    (pod,), (plans,) = pods(variant), rendered(variant, "ConfigMap")
    container = pod["spec"].get("initContainers", pod["spec"]["containers"])[0]
    for name, text in plans["data"].items():
        (tmp_path / name).write_text(text.replace("vllm:8000", f"127.0.0.1:{free_port()}"))
    mount = container["volumeMounts"][0]["mountPath"]
    arguments = [word.replace(mount, str(tmp_path)).replace("0.0.0.0", "127.0.0.1") for word in container["args"]]
    with child(tmp_path / "out", *arguments, "--port", 0, "--admin-port", 0) as gateway:
        httpx.get(gateway.gateway_urls()[0], trust_env=False, timeout=60)  # it has started once this is answered
        for kind in ("startup", "readiness", "liveness"):
            url = gateway.gateway_urls()[1] + container[f"{kind}Probe"]["httpGet"]["path"]
            assert httpx.get(url, trust_env=False, timeout=60).status_code == 200


def test_the_worked_examples_classifiers_and_fallback_agree_on_real_triton(triton_url, serve):
    plan = yaml.safe_load((MANIFESTS / "dedicated-gpu/plan.yaml").read_text())
    plan["upstreams"]["classifiers"]["urls"], plan["upstreams"]["llm"]["urls"] = triton_url, f"127.0.0.1:{free_port()}"
    body = {"inputs": [{"name": "TEXT", "datatype": "BYTES", "shape": [1, 1], "data": ["A refund, please"]}]}
    routes = (f"{triton_url}/v2/models/intent/infer", f"{serve(plan).url}/chat/intent/v2/models/intent/infer")
    real, static = (
        httpx.post(url, json=body, headers={"X-Remaining-Budget-Ms": "0"}, trust_env=False).json()["outputs"][0]
        for url in routes
    )
    assert real == static | {"data": ["returns"]}
    for stage in (each for each in plan["pipelines"]["chat"]["stages"] if each["upstream"] == "classifiers"):
        batching = httpx.get(f"{triton_url}/v2/models/{stage['name']}/config", trust_env=False).json()[
            "dynamic_batching"
        ]
        assert batching["default_queue_policy"]["default_timeout_microseconds"] == stage["max_ms"] * 1000


@pytest.mark.vllm
def test_real_vllm_reads_the_arguments_that_compose_and_kubernetes_give_it():
    composed = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["vllm"]["command"]
    deployment, _ = yaml.safe_load_all((MANIFESTS / "dedicated-gpu/vllm.yaml").read_text())
    program = """
import sys
from vllm.entrypoints.launchers.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
print(make_arg_parser(FlexibleArgumentParser()).parse_args(sys.argv[1:]).max_num_seqs)
"""
    environment = {"VLLM_TARGET_DEVICE": "cpu", "HF_HUB_OFFLINE": "1", "PATH": "/usr/bin:/bin"}
    for arguments in (composed, deployment["spec"]["template"]["spec"]["containers"][0]["args"]):
        assert output_of(INSTALLED / "vllm/bin/python", "-c", program, *arguments, env=environment).endswith("32\n")
