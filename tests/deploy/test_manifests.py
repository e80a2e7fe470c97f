"""The overlays fit the schemas, and their parts fit each other and the product."""

import shutil

import kubernetes_validate
import pydantic
import pytest
import yaml
from cloudcoil.models.keda.v1alpha1 import ScaledObject

from duplexfleet_gateway.app import create_app
from duplexfleet_gateway.gateway import Gateway
from duplexfleet_gateway.settings import GatewaySettings
from duplexfleet_workers.runtime.plugins import installed_kinds
from tests.deploy.containers import image
from tests.deploy.manifests import OVERLAYS, render, render_folder, scaling_queries
from tests.support.processes import ROOT

KUBERNETES_VERSIONS = "1.30", "1.37"  # The oldest that has preStop's sleep, and the newest.
KINDS = set(installed_kinds()) - {"echo"}
POOLS = {f"worker-{kind}" for kind in KINDS}


@pytest.fixture(params=OVERLAYS)
def manifests(request):
    return render(request.param)


def validate(resource):
    if resource["kind"] == "ScaledObject":
        ScaledObject.model_validate(resource, strict=True, extra="forbid")
    elif resource["kind"] != "PodMonitor":  # Its fields are checked one by one, below.
        for version in KUBERNETES_VERSIONS:
            kubernetes_validate.validate(resource, version, strict=True)


def test_every_resource_fits_its_schema():
    resources = [resource for overlay in OVERLAYS for resource in render(overlay)]
    for resource in {repr(resource): resource for resource in resources}.values():
        validate(resource)


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ("Deployment", "livenessProbe", "livelinessProbe"),
        ("Deployment", "value: '8090'", "value: 8090"),
        ("Ingress", "pathType: Exact", ""),
        ("ScaledObject", "cooldownPeriod", "coolDownPeriod"),
        ("ScaledObject", "threshold: '1'", "threshold: 1"),
    ],
)
def test_a_broken_resource_does_not(kind, good, bad):
    text = yaml.safe_dump(render("cpu").of(kind)[0])
    with pytest.raises((kubernetes_validate.ValidationError, pydantic.ValidationError)):
        validate(yaml.safe_load(text.replace(good, bad)))


def test_pods_are_confined(manifests):
    for name, pod in manifests.pods.items():
        spec, (container,) = pod["spec"], pod["spec"]["containers"]
        assert spec["automountServiceAccountToken"] is spec["enableServiceLinks"] is False
        assert spec["securityContext"]["runAsNonRoot"]
        assert spec["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
        assert container["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }
        assert container["resources"]["requests"].keys() >= {"cpu", "memory"}
        if name != "redis":
            built = image("worker-cpu" if name in POOLS else "gateway")
            assert built.user == "{runAsUser}:{runAsGroup}".format(**spec["securityContext"])
            written = {built.environment["HOME"]}
            written |= {built.environment["HF_HOME"]} if name in POOLS else set()
            assert {mount["mountPath"] for mount in container["volumeMounts"]} == written


def test_no_pod_starts_without_the_secret_which_is_not_shipped(manifests):
    assert manifests.of("Secret") == []
    for name, pod in manifests.pods.items():
        sources = [v.get("valueFrom", {}) for v in pod["spec"]["containers"][0]["env"]]
        references = [source["secretKeyRef"] for source in sources if "secretKeyRef" in source]
        required = {each["key"] for each in references if not each.get("optional")}
        assert required == {"redis-password"} | ({"auth-token"} if name == "gateway" else set())


def test_each_selector_finds_the_workload_of_its_own_name(manifests):
    for resource in manifests.of("Deployment", "StatefulSet", "PodDisruptionBudget"):
        assert manifests.selected_by(resource["spec"]["selector"]) == {resource["metadata"]["name"]}
    for service in manifests.of("Service"):
        name, spec = service["metadata"]["name"], service["spec"]
        assert manifests.selected_by({"matchLabels": spec["selector"]}) == {name}
        (port,) = spec["ports"]
        assert {"name": port["targetPort"], "containerPort": port["port"]} == port_of(
            manifests, name
        )
    budgets = {budget["metadata"]["name"] for budget in manifests.of("PodDisruptionBudget")}
    assert budgets == {"gateway", *POOLS}


def port_of(manifests, name):
    (port,) = manifests.pods[name]["spec"]["containers"][0]["ports"]
    return port


def test_each_pool_and_the_gateway_has_one_scaler_and_no_fixed_size(manifests):
    scalers = manifests.of("ScaledObject", "HorizontalPodAutoscaler")
    targets = [scaler["spec"]["scaleTargetRef"]["name"] for scaler in scalers]
    assert targets == [scaler["metadata"]["name"] for scaler in scalers]
    assert sorted(targets) == sorted(["gateway", *POOLS])
    for name in targets:
        assert "replicas" not in manifests.named("Deployment", name)["spec"]


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_a_copied_overlay_makes_a_fleet_in_another_namespace(overlay, tmp_path):
    folder = shutil.copytree(ROOT / "k8s", tmp_path / "k8s") / "overlays" / overlay
    file = folder / "kustomization.yaml"
    file.write_text(file.read_text().replace("namespace: duplexfleet", "namespace: shard-2"))
    manifests = render_folder(folder)
    assert {r["metadata"].get("namespace", r["metadata"]["name"]) for r in manifests} == {"shard-2"}
    for kind in KINDS:
        query = scaling_queries(manifests)[f"worker-{kind}"]
        assert f'{{namespace="shard-2", kind="{kind}"}}' in query


def test_gpu_workers_have_a_gpu_the_cuda_image_and_the_shared_cache():
    manifests = render("gpu")
    for name, pod in manifests.pods.items():
        (container,) = pod["spec"]["containers"]
        claims = [
            v["persistentVolumeClaim"]
            for v in pod["spec"]["volumes"]
            if "persistentVolumeClaim" in v
        ]
        is_worker = name in POOLS
        assert container["resources"]["limits"].get("nvidia.com/gpu", 0) == is_worker
        assert ("worker-cuda" in container["image"]) == is_worker
        assert claims == [{"claimName": "models"}] * is_worker
    assert manifests.named("PersistentVolumeClaim", "models")["spec"]["accessModes"] == [
        "ReadWriteMany"
    ]


def test_the_ingress_leads_to_every_route_but_those_that_ask_for_no_token(manifests):
    (rule,) = manifests.named("Ingress", "gateway")["spec"]["rules"]

    def is_routed(route):
        return any(
            route == each["path"]
            or (each["pathType"] == "Prefix" and route.startswith(each["path"].rstrip("/") + "/"))
            for each in rule["http"]["paths"]
        )

    routes = paths_of(create_app(Gateway(GatewaySettings())).routes)
    assert {"/api/chat", "/v1/realtime/client_secrets"} < routes
    assert {route for route in routes if not is_routed(route)} == {"/health", "/metrics", "/ready"}


def test_the_ingress_outlasts_an_idle_call_and_passes_the_largest_upload(manifests):
    annotations = manifests.named("Ingress", "gateway")["metadata"]["annotations"]
    proxy = {name.rpartition("/proxy-")[2]: value for name, value in annotations.items()}
    limits = GatewaySettings()
    assert min(int(proxy["read-timeout"]), int(proxy["send-timeout"])) > limits.idle_timeout_s
    assert int(proxy["body-size"].removesuffix("m")) * 2**20 > limits.max_upload_bytes


def paths_of(routes):
    paths = set()
    for route in routes:
        included = getattr(route, "original_router", None)
        paths |= paths_of(included.routes) if included else {route.path}
    return paths


def test_gateways_stay_ready_for_as_long_as_calls_outlast_redis(manifests):
    probe = manifests.pods["gateway"]["spec"]["containers"][0]["readinessProbe"]
    patience_s = probe["periodSeconds"] * (probe["failureThreshold"] - 1)
    assert patience_s > GatewaySettings().outage_timeout_s


def test_prometheus_scrapes_every_process(manifests):
    (monitor,) = manifests.of("PodMonitor")
    assert monitor["spec"].keys() == {"selector", "jobLabel", "podMetricsEndpoints"}
    scraped = manifests.selected_by(monitor["spec"]["selector"])
    assert scraped == manifests.pods.keys() - {"redis"}
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    assert {port_of(manifests, name)["name"] for name in scraped} == {endpoint["port"]}


def test_the_network_allows_what_the_fleet_needs_and_no_more(manifests):
    def allows(pod, direction, peer, port):
        """The peer is a workload's name, or another namespace's."""
        policies = [
            policy["spec"]
            for policy in manifests.of("NetworkPolicy")
            if direction.title() in policy["spec"]["policyTypes"]
            and pod in manifests.selected_by(policy["spec"]["podSelector"])
        ]
        return not policies or any(
            port in [each["port"] for each in rule["ports"]]
            and any(matches(one, peer) for one in rule.get("from", rule.get("to", [{}])))
            for policy in policies
            for rule in policy.get(direction, ())
        )

    def matches(one, peer):
        if "namespaceSelector" in one:
            return one["namespaceSelector"]["matchLabels"] == {"kubernetes.io/metadata.name": peer}
        return "podSelector" not in one or peer in manifests.selected_by(one["podSelector"])

    def callers_of(name):
        port = port_of(manifests, name)["containerPort"]
        peers = {
            p for p in [*manifests.pods, "monitoring", "other"] if allows(name, "ingress", p, port)
        }
        return {p for p in peers if allows(p, "egress", name, port)}

    processes = {"gateway", "jobs", *POOLS}
    assert callers_of("redis") == processes
    assert callers_of("gateway") == {"monitoring", "other"}
    assert [callers_of(name) for name in ["jobs", *POOLS]] == [{"monitoring"}] * (len(POOLS) + 1)
    assert {name for name in manifests.pods if allows(name, "egress", "other", 53)} == processes
    assert {name for name in manifests.pods if allows(name, "egress", "other", 443)} == POOLS
