"""Checks the engines' fast paths against their plain ones, and times them on random weights."""

import argparse
import json  # Not `duplexfleet.json`, which a bare machine cannot import.
import logging
from pathlib import Path

from duplexfleet_workers.models.gpu_bench.report import PARTS, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--parts", default=",".join(PARTS), help="comma-separated; all by default")
    parser.add_argument("--output", type=Path, help="a file for the report, which is also printed")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    try:
        report, is_valid = measure(options.device, options.parts.split(","))
    except ValueError as error:
        parser.exit(2, f"{error}\n")
    print(text := json.dumps(report, indent=2))
    if options.output:
        options.output.write_text(text + "\n")
    parser.exit(0 if is_valid else 1)


if __name__ == "__main__":
    main()
