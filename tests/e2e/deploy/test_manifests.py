"""The overlays fit the schemas, and their parts fit each other and the product."""

import jsonschema
import kubernetes_validate
import pydantic
import pytest
import yaml
from cloudcoil.models.keda.v1alpha1 import ScaledObject

from duplexfleet.media.decoders.pool import DecoderPool
from duplexfleet.plane.redis.server import RedisServer
from duplexfleet_gateway.app import create_app
from duplexfleet_gateway.routes.jobs.service import JobService
from duplexfleet_gateway.session.gateway import Gateway
from duplexfleet_gateway.settings import GatewaySettings
from duplexfleet_workers.sdk.plugins import installed_kinds
from tests.e2e.deploy.containers import image
from tests.e2e.deploy.gateway_api import route_schema
from tests.e2e.deploy.manifests import (
    OVERLAYS,
    WITH_CLUSTER,
    WITH_INGRESS,
    WITH_WEBRTC,
    render,
    render_edited,
    scaling_queries,
)

KUBERNETES_VERSIONS = "1.30", "1.37"  # The oldest that has preStop's sleep, and the newest.
KINDS = set(installed_kinds()) - {"echo"}
POOLS = {f"worker-{kind}" for kind in KINDS}


@pytest.fixture(params=OVERLAYS)
def manifests(request):
    return render(request.param)


def validate(resource):
    if resource["kind"] == "ScaledObject":
        ScaledObject.model_validate(resource, strict=True, extra="forbid")
    elif resource["kind"] == "HTTPRoute":
        jsonschema.validate(resource, route_schema())
    elif resource["kind"] != "PodMonitor":  # test_prometheus_scrapes... checks its fields.
        for version in KUBERNETES_VERSIONS:
            kubernetes_validate.validate(resource, version, strict=True)


def test_every_resource_fits_its_schema():
    resources = [resource for overlay in OVERLAYS for resource in render(overlay)]
    resources += render_edited("cpu", WITH_INGRESS) + render_edited("cpu", *WITH_CLUSTER)
    resources += render_edited("cpu", *WITH_WEBRTC)
    for resource in {repr(resource): resource for resource in resources}.values():
        validate(resource)


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ("Deployment", "livenessProbe", "livelinessProbe"),
        ("Deployment", "value: '8090'", "value: 8090"),
        ("Ingress", "pathType: Exact", ""),
        ("HTTPRoute", "type: PathPrefix", "type: Prefix"),
        ("HTTPRoute", "request: 0s", "request: 0"),
        ("HTTPRoute", "sectionName", "section"),
        ("ScaledObject", "cooldownPeriod", "coolDownPeriod"),
        ("ScaledObject", "threshold: '1'", "threshold: 1"),
    ],
)
def test_a_broken_resource_does_not_fit_its_schema(kind, good, bad):
    text = yaml.safe_dump(
        (render("cpu").of(kind) or render_edited("cpu", WITH_INGRESS).of(kind))[0]
    )
    errors = (
        kubernetes_validate.ValidationError,
        jsonschema.ValidationError,
        pydantic.ValidationError,
    )
    with pytest.raises(errors):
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
def test_a_copied_overlay_makes_a_fleet_in_another_namespace(overlay):
    manifests = render_edited(overlay, ("namespace: duplexfleet", "namespace: shard-2"))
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


def routes_left_out(paths):
    """The gateway's routes that no (type, path) of a proxy's rule matches."""

    def is_routed(route):
        return any(
            route == path or (match != "Exact" and route.startswith(path.rstrip("/") + "/"))
            for match, path in paths
        )

    settings = GatewaySettings()
    app = create_app(Gateway(settings), JobService(settings), DecoderPool(settings))
    routes = paths_of(app.routes)
    assert {"/api/chat", "/v1/duplex", "/v1/realtime/client_secrets"} < routes
    return {route for route in routes if not is_routed(route)}


def test_the_route_leads_to_all_but_the_probes_and_metrics_and_cuts_no_call(manifests):
    assert manifests.of("Ingress") == []
    (rule,) = manifests.named("HTTPRoute", "gateway")["spec"]["rules"]
    paths = [(match["path"]["type"], match["path"]["value"]) for match in rule["matches"]]
    assert routes_left_out(paths) == {"/health", "/metrics", "/ready"}
    assert rule["timeouts"] == {"request": "0s"}
    (backend,) = rule["backendRefs"]
    (port,) = manifests.named("Service", backend["name"])["spec"]["ports"]
    assert (port["port"], port["appProtocol"]) == (backend["port"], "kubernetes.io/ws")


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_ingress_replaces_the_route_and_leads_to_the_same_paths(overlay):
    manifests = render_edited(overlay, WITH_INGRESS, ("duplexfleet.example.com", "mine.test"))
    assert manifests.of("HTTPRoute") == []
    ingress = manifests.named("Ingress", "gateway")
    (rule,) = ingress["spec"]["rules"]
    assert (ingress["metadata"]["namespace"], rule["host"]) == ("duplexfleet", "mine.test")
    paths = [(each["pathType"], each["path"]) for each in rule["http"]["paths"]]
    assert routes_left_out(paths) == {"/health", "/metrics", "/ready"}


def test_the_ingress_outlasts_an_idle_call_and_passes_the_largest_upload():
    ingress = render_edited("cpu", WITH_INGRESS).named("Ingress", "gateway")
    annotations = ingress["metadata"]["annotations"]
    proxy = {name.rpartition("/proxy-")[2]: value for name, value in annotations.items()}
    limits = GatewaySettings()
    assert min(int(proxy["read-timeout"]), int(proxy["send-timeout"])) > limits.idle_timeout_s
    assert int(proxy["body-size"].removesuffix("m")) * 2**20 > limits.max_upload_bytes


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_cluster_component_leads_every_process_to_a_cluster_and_drops_the_one_redis(overlay):
    manifests, usual = render_edited(overlay, *WITH_CLUSTER), render(overlay)
    assert manifests.pods.keys() == usual.pods.keys() - {"redis"}
    policy = manifests.named("NetworkPolicy", "redis-clients")
    assert [r for r in manifests if r["metadata"]["name"].startswith("redis")] == [policy]
    (settings,) = manifests.of("ConfigMap")
    for pod in manifests.pods.values():
        (source,) = pod["spec"]["containers"][0]["envFrom"]
        assert source["configMapRef"]["name"] == settings["metadata"]["name"]
    assert settings["data"]["DUPLEXFLEET_LOG_FORMAT"] == "json"
    ((host, port),) = RedisServer(settings["data"]["DUPLEXFLEET_REDIS_URL"]).seeds
    assert manifests.selected_by(policy["spec"]["podSelector"]) == manifests.pods.keys()
    to_cluster, to_dns = policy["spec"]["egress"]
    namespace = {"matchLabels": {"kubernetes.io/metadata.name": host.split(".")[1]}}
    assert to_cluster == {"to": [{"namespaceSelector": namespace}], "ports": [{"port": port}]}
    assert {each["port"] for each in to_dns["ports"]} == {53}
    assert manifests.of("ScaledObject") == usual.of("ScaledObject")


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_webrtc_component_lets_anyone_reach_the_gateways_media_ports_and_no_more(overlay):
    manifests, usual = render_edited(overlay, *WITH_WEBRTC), render(overlay)
    changed = {(r["kind"], r["metadata"]["name"]) for r in manifests if r not in usual}
    assert changed == {
        ("Namespace", "duplexfleet"),
        ("Deployment", "gateway"),
        ("NetworkPolicy", "media"),
    }
    test_pods_are_confined(manifests)
    (namespace,) = manifests.of("Namespace")
    assert namespace["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] == "privileged"

    ports = manifests.pods["gateway"]["spec"]["containers"][0]["ports"]
    media = [
        {"port": p["containerPort"], "protocol": p["protocol"]} for p in ports if "hostPort" in p
    ]
    policy = manifests.named("NetworkPolicy", "media")["spec"]
    assert manifests.selected_by(policy["podSelector"]) == {"gateway"}
    assert (policy["policyTypes"], policy["ingress"]) == (["Ingress"], [{"ports": media}])


def paths_of(routes):
    paths = set()
    for route in routes:
        included = getattr(route, "original_router", None)
        paths |= paths_of(included.routes) if included else {route.path}
    return paths


def test_gateways_stay_ready_for_as_long_as_calls_outlast_redis(manifests):
    probe = manifests.pods["gateway"]["spec"]["containers"][0]["readinessProbe"]
    stays_ready_s = probe["periodSeconds"] * (probe["failureThreshold"] - 1)
    assert stays_ready_s > GatewaySettings().outage_timeout_s


def test_keda_stops_no_worker_that_may_still_be_loading(manifests):
    for name in POOLS:
        probe = manifests.pods[name]["spec"]["containers"][0]["startupProbe"]
        scaling = manifests.named("ScaledObject", name)["spec"]
        wait_s = min(scaling["cooldownPeriod"], scaling["initialCooldownPeriod"])
        assert wait_s > probe["periodSeconds"] * probe["failureThreshold"]


def test_prometheus_scrapes_every_process(manifests):
    (monitor,) = manifests.of("PodMonitor")
    assert monitor["metadata"]["labels"]["release"] == "kube-prometheus-stack"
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
