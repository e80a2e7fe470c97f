"""The overlays, as kustomize renders them."""

import functools
import shutil
import tempfile
from pathlib import Path

import yaml

from tests.e2e.deploy import tools
from tests.support.processes import ROOT

OVERLAYS = sorted(path.name for path in (ROOT / "k8s" / "overlays").iterdir())
WITH_INGRESS = "# components:", "components:"
WITH_CLUSTER = WITH_INGRESS, ("components/ingress", "components/redis-cluster")
WITH_WEBRTC = WITH_INGRESS, ("components/ingress", "components/webrtc")


class Manifests(list):
    def of(self, *kinds):
        return [resource for resource in self if resource["kind"] in kinds]

    def named(self, kind, name):
        (resource,) = (r for r in self.of(kind) if r["metadata"]["name"] == name)
        return resource

    @property
    def pods(self):
        """The template of each workload's pods, by the workload's name."""
        workloads = self.of("Deployment", "StatefulSet")
        return {w["metadata"]["name"]: w["spec"]["template"] for w in workloads}

    def selected_by(self, selector):
        """The names of the workloads whose pods a label selector matches."""
        wanted = {key: [value] for key, value in selector.get("matchLabels", {}).items()}
        for expression in selector.get("matchExpressions", ()):
            assert expression["operator"] == "In"
            wanted[expression["key"]] = expression["values"]
        return {
            name
            for name, pod in self.pods.items()
            if all(pod["metadata"]["labels"].get(key) in wanted[key] for key in wanted)
        }


def render_folder(folder):
    return Manifests(yaml.safe_load_all(tools.output("kustomize", folder)))


@functools.cache
def render(overlay):
    return render_folder(ROOT / "k8s" / "overlays" / overlay)


@functools.cache
def render_edited(overlay, *replacements):
    """A copy of the overlay, with each (old, new) pair replaced in its kustomization.yaml."""
    with tempfile.TemporaryDirectory() as copy:
        folder = shutil.copytree(ROOT / "k8s", Path(copy, "k8s")) / "overlays" / overlay
        file = folder / "kustomization.yaml"
        for old, new in replacements:
            file.write_text(file.read_text().replace(old, new))
        return render_folder(folder)


def scaling_queries(manifests):
    return {
        scaled["metadata"]["name"]: scaled["spec"]["triggers"][0]["metadata"]["query"]
        for scaled in manifests.of("ScaledObject")
    }
