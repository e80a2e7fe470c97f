"""`bench control`, at a tiny size."""

import json

import pytest


def test_it_adds_up_each_kind_of_call_at_its_rate(bench):
    result = bench("control", "--small", 31, "--large", 900, "--samples", 25, "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)["900_callers"]
    assert report.pop("fleet") == {"workers": 30, "gateways": 6}
    total = report.pop("total")["core_percent"]
    assert (report["admit"]["per_s"], report["advertise"]["per_s"]) == (3, 30)
    assert all(row["cpu_us"] > 0 for row in report.values())
    shares = (row["cpu_us"] * row["per_s"] / 10_000 for row in report.values())
    assert total == pytest.approx(sum(shares), abs=0.2)
