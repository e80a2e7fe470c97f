"""A script that runs a module where only a few distributions, and their needs, seem installed."""

_SCRIPT = """
import runpy, sys
from importlib import metadata
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name as canonical

for name in allowed:
    needs = map(Requirement, metadata.requires(name) or ())
    applying = (need for need in needs if not need.marker or need.marker.evaluate({"extra": ""}))
    allowed += {canonical(need.name) for need in applying} - set(allowed)
blocked = {"duplexfleet", "moshi"} | {
    module
    for module, owners in metadata.packages_distributions().items()
    if not {canonical(owner) for owner in owners} & set(allowed)
}
sys.modules.update(dict.fromkeys(blocked - {"duplexfleet_workers", *sys.modules}))
runpy.run_module(main, run_name="__main__")
"""


def run_module_with_only(module, *more_distributions):
    allowed = ["torch", "numpy", "safetensors", *more_distributions]
    return f"main, allowed = {module!r}, {allowed!r}\n{_SCRIPT}"
