"""Validate the manifests against a real kube-apiserver. The cluster has no node, so no pod runs."""

import json
import secrets
import socket
import subprocess
import time
from contextlib import ExitStack
from functools import partial
from urllib.parse import urlsplit

import pytest
import yaml

from serving.config import load_config
from tests.deploy.tools import ROOT, get_tool_path, run_tool

OVERLAYS = sorted(path.name for path in (ROOT / "deploy/overlays").iterdir())
SECRET_KEYS = {"api-key", "vllm-key"}  # the keys that docs/deployment.md tells users to set


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    token, key, port = secrets.token_hex(), directory / "signing.key", find_free_port()
    client_url, peer_url = (f"http://127.0.0.1:{find_free_port()}" for _ in range(2))
    (directory / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    (directory / "kubeconfig").touch()
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    servers = {
        "etcd": {
            "data-dir": directory / "etcd",
            "listen-client-urls": client_url,
            "advertise-client-urls": client_url,
            "listen-peer-urls": peer_url,
        },
        "kube-apiserver": {
            "etcd-servers": client_url,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "cert-dir": directory,
            "token-auth-file": directory / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": "strictserve-test",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.0.0.0/24",
            "disable-admission-plugins": "ServiceAccount",  # no controller runs to create the accounts
        },
    }
    command = partial(
        run_tool,
        "kubectl",
        f"--kubeconfig={directory / 'kubeconfig'}",
        f"--cache-dir={directory / 'cache'}",
        f"--server=https://127.0.0.1:{port}",
        f"--certificate-authority={directory / 'apiserver.crt'}",
        f"--token={token}",
        "--namespace=strictserve",
        "--warnings-as-errors",
    )
    with ExitStack() as stack:
        log = stack.enter_context((directory / "log").open("w"))
        for name, options in servers.items():
            arguments = [f"--{option}={value}" for option, value in options.items()]
            process = stack.enter_context(subprocess.Popen([get_tool_path(name), *arguments], stdout=log, stderr=log))
            stack.callback(process.kill)
        deadline = time.monotonic() + 120
        while command("get", "--raw=/readyz", check=False).returncode:
            assert process.poll() is None and time.monotonic() < deadline, (directory / "log").read_text()[-3000:]
            time.sleep(0.5)
        yield command


@pytest.fixture(scope="module", params=OVERLAYS)
def objects(request, kubectl):
    """The objects of one overlay, as stored by kube-apiserver."""
    manifests = run_tool("kustomize", "build", f"deploy/overlays/{request.param}").stdout
    apply_result = kubectl(
        "apply", "--server-side", "--validate=strict", "--output=json", "--filename=-", input=manifests
    )
    return json.loads(apply_result.stdout)["items"]


def filter_by_kind(objects, *kinds):
    return {item["metadata"]["name"]: item for item in objects if item["kind"] in kinds}


def get_workloads(objects):
    return {name: item["spec"] for name, item in filter_by_kind(objects, "Deployment", "StatefulSet").items()}


def submit_pod(kubectl, workload, **options):
    spec = workload["template"]["spec"]
    claims = [claim["metadata"]["name"] for claim in workload.get("volumeClaimTemplates", [])]
    volumes = spec["volumes"] + [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec | {"volumes": volumes}}
    return kubectl("create", "--dry-run=server", "--filename=-", input=yaml.dump(pod), **options)


def test_pods_pass_restricted_pod_security_policy(kubectl, objects):
    for workload in get_workloads(objects).values():
        assert "created" in submit_pod(kubectl, workload).stdout


def test_pod_security_policy_rejects_root_user(kubectl, objects):
    spec = get_workloads(objects)["router"]["template"]["spec"] | {"securityContext": {"runAsUser": 0}}
    assert "violates PodSecurity" in submit_pod(kubectl, {"template": {"spec": spec}}, check=False).stderr


def test_workloads_have_service_autoscaler_policies_and_probes(objects):
    for name, workload in get_workloads(objects).items():
        labels = workload["template"]["metadata"]["labels"]
        assert labels in [service["spec"]["selector"] for service in filter_by_kind(objects, "Service").values()]
        assert filter_by_kind(objects, "PodDisruptionBudget")[name]["spec"]["selector"]["matchLabels"] == labels
        assert filter_by_kind(objects, "HorizontalPodAutoscaler")[name]["spec"]["scaleTargetRef"]["name"] == name
        policies = [policy["spec"] for policy in filter_by_kind(objects, "NetworkPolicy").values()]
        assert any(policy["podSelector"].get("matchLabels") == labels and policy.get("ingress") for policy in policies)
        (container,) = workload["template"]["spec"]["containers"]
        assert container.keys() >= {"startupProbe", "readinessProbe", "livenessProbe"}
        references = [variable["valueFrom"]["secretKeyRef"] for variable in container["env"] if "valueFrom" in variable]
        assert {reference["key"] for reference in references if not reference.get("optional")} <= SECRET_KEYS


def test_models_yaml_matches_cluster_resources(objects, tmp_path):
    router = get_workloads(objects)["router"]["template"]["spec"]
    volumes = {volume["name"]: volume for volume in router["volumes"]}
    mounted = filter_by_kind(objects, "ConfigMap")[volumes["config"]["configMap"]["name"]]
    (tmp_path / "models.yaml").write_text(mounted["data"]["models.yaml"])
    (model,) = load_config(tmp_path / "models.yaml").models.values()
    (container,) = router["containers"]
    for backend in model.backends:
        if backend.kind == "llamacpp":
            assert str(backend.threads) == container["resources"]["requests"]["cpu"]
            assert "ephemeral" in volumes["data"]
            continue
        address = urlsplit(backend.url)
        assert filter_by_kind(objects, "Service")[address.hostname]["spec"]["clusterIP"] == "None"
        assert backend.api_key_env in [variable["name"] for variable in container["env"]]
        (vllm,) = get_workloads(objects)["vllm"]["template"]["spec"]["containers"]
        assert {model.source, f"--port={address.port}"} <= set(vllm["args"])
        assert vllm["resources"]["limits"]["nvidia.com/gpu"] == "1"
