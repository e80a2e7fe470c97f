"""Checks the engines' fast paths against their plain ones, and times them on random weights."""

import argparse
import json  # Not `duplexfleet.json`, which a bare machine cannot import.
import logging
import time
from pathlib import Path

from duplexfleet_workers.models.gpu_bench import DEFAULT_BUDGET_S


def main() -> None:
    started_at = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--parts", default="", help="comma-separated; all by default")
    parser.add_argument("--budget", type=float, default=DEFAULT_BUDGET_S, help="seconds for all")
    parser.add_argument("--output", type=Path, help="a file for the report, which is also printed")
    options = parser.parse_args()
    if not 0 < options.budget <= 86_400:
        parser.error("--budget must be above 0, and at most a day")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")

    # On a new machine this import is slow, so it has to count towards the budget.
    from duplexfleet_workers.models.gpu_bench.report import PARTS, measure

    parts = options.parts.split(",") if options.parts else list(PARTS)
    try:
        report, is_valid = measure(options.device, parts, deadline=started_at + options.budget)
    except ValueError as error:
        parser.exit(2, f"{error}\n")
    print(text := json.dumps(report, indent=2))
    if options.output:
        options.output.write_text(text + "\n")
    parser.exit(0 if is_valid else 1)


if __name__ == "__main__":
    main()
