"""The other end of harness.py: starts pytest in Pyodide."""

import json
import os
from pathlib import Path

import pytest


class Outcomes:
    def __init__(self):
        self.ids = {"passed": [], "skipped": [], "failed": []}

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.ids[report.outcome].append(report.nodeid)


async def main(argument, emit):
    request = json.loads(argument)
    os.environ["SERVED_URL"] = request["url"]
    os.chdir(Path(__file__).with_name("suite"))
    outcomes = Outcomes()
    options = ["-v", "--capture=sys", "--tb=short", "--durations=5", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
    status = pytest.main([*options, *request["arguments"]], plugins=[outcomes])
    return json.dumps({"status": int(status), **outcomes.ids})
