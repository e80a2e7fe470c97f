"""A function that `call.lua` does not list would fail only on a cluster, and only when called."""

import re
from pathlib import Path

from duplexfleet import plane

PLANE = Path(plane.__file__).parent
MADE = re.compile(r"local (\w+) = (?:control|partition)_(?:update|question)\(\s*'(\w+)'")


def test_it_lists_every_function_that_works_on_another_shard():
    made = {pair for path in PLANE.rglob("*.lua") for pair in MADE.findall(path.read_text())}
    table = (PLANE / "redis/lua/call.lua").read_text().split("FUNCTIONS = {")[1].split("}")[0]
    listed = {(function, name) for name, function in re.findall(r"(\w+) = (\w+)", table)}
    assert made
    assert listed == made
