"""Draw the docs' plots from the JSON reports of `bench plane --beside peer` or `bench long`.

It needs matplotlib: python -m duplexfleet_bench.plot REPORT.json... -o docs/benchmarks.png
"""

import argparse
import json  # Unlike orjson, it reads `Infinity`, and a report that a shell saved as UTF-16.
from pathlib import Path
from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes

Report = dict[str, Any]

SERVERS = {
    "fleet": "duplexfleet",
    "peer": "vLLM-Omni",
    "peer_without_compression": "vLLM-Omni, no compression",
}


def draw_plane(cpu: Axes, delay: Axes, reports: list[Report]) -> None:
    reports = sorted(reports, key=lambda report: report["sessions"])
    sessions = [report["sessions"] for report in reports]
    for number, (server, label) in enumerate(SERVERS.items()):
        style = {"color": f"C{number}", "marker": "o", "markersize": 4}
        costs = [report[server]["cpu_us_per_frame"] for report in reports]
        cpu.plot(sessions, [sum(c.values()) - c["generator"] for c in costs], label=label, **style)
        if server == "fleet":
            alone = [cost["gateway"] for cost in costs]
            cpu.plot(sessions, alone, "--", label="its gateway alone", **style)
        trips = [report[server]["round_trip_ms"] for report in reports]
        delay.plot(sessions, [trip["p50"] for trip in trips], label=label, **style)
        delay.plot(sessions, [trip["p99"] for trip in trips], ":", **style)
    cpu.set(title="CPU for one echoed frame", xlabel="Sessions", ylabel="µs", ylim=0)
    delay.set(title="Round trip: p50, and p99 dotted", xlabel="Sessions", ylabel="ms", yscale="log")
    delay.yaxis.set_major_formatter("{x:g}")
    cpu.legend()


def draw_long_calls(memory: Axes, delay: Axes, reports: list[Report]) -> None:
    for number, report in enumerate(reports, len(SERVERS)):
        tenths = [row for name, row in report["stretches"].items() if name.startswith("tenth")]
        label = report["model"].rpartition("/")[2]
        for axes, figure in ((memory, "worker_mib"), (delay, "p50_ms")):
            growth = [tenth[figure] / tenths[0][figure] for tenth in tenths]
            axes.plot(range(1, 11), growth, f"C{number}o-", label=label, markersize=4)
    scales = {"xlabel": "Tenth of a long call", "ylabel": "Over the first tenth", "ylim": (0, 2)}
    memory.set(title="The worker's memory", **scales)
    delay.set(title="Latency, p50", **scales)
    memory.legend(loc="lower left")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path)
    parser.add_argument("-o", dest="picture", required=True)
    given = parser.parse_args()
    reports = [json.loads(path.read_bytes()) for path in given.reports]
    rows = {
        draw: own
        for draw, field in ((draw_plane, "peer"), (draw_long_calls, "stretches"))
        if (own := [report for report in reports if field in report])
    }
    if not rows:
        parser.error("no report is of `bench plane --beside peer` or of `bench long`")
    size_inches = 10, 3.5 * len(rows)
    figure, grid = pyplot.subplots(
        len(rows), 2, figsize=size_inches, layout="constrained", squeeze=False
    )
    for (left, right), (draw, own) in zip(grid, rows.items(), strict=True):
        draw(left, right, own)
        left.grid(alpha=0.3)
        right.grid(alpha=0.3)
    figure.savefig(given.picture, dpi=100)


if __name__ == "__main__":
    main()
