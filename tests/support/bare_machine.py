"""A script that runs a module where only a few distributions, and their needs, seem installed."""

_SCRIPT = """
import re, runpy, sys
from importlib import metadata

def canonical(name):
    return re.sub(r"[-_.]+", "-", name).lower()

for name in allowed:
    needs = [need for need in metadata.requires(name) or () if ";" not in need]
    allowed += {canonical(re.match(r"[\\w.-]+", need)[0]) for need in needs} - set(allowed)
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
