"""Runs the vendor's device tests, unchanged, under `pto run -m pytest`, and prints the table by folder.

    python bench/vendor_tests.py PATH/TO/pypto [--only matmul/] [--failed]

A test function passes if all its cases pass within the time limit, and it launches a kernel or expects an
error. Results gather in a file, so a sweep can be interrupted, and `--failed` runs only what has not passed.
This file is also the pytest plugin that counts launches and keeps the time limit.
"""

from __future__ import annotations

import argparse
import collections
import inspect
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest

TESTS = Path("python/tests/st/pypto_pro/frontend")


def read_results(path):
    """The latest result of each test function."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {result["test"]: result for result in map(json.loads, lines)}


def append_result(path, result):
    with path.open("a") as file:
        file.write(json.dumps(result) + "\n")


def smaller(constant):
    """A constant of an attention test, shrunk: lengths keep their tails, and blocks get several tiles."""
    if isinstance(constant, tuple):
        return tuple(map(smaller, constant))
    if type(constant) is not int:
        return constant
    repeats_and_blocks = {20: 2, 24: 3, 28: 3, 32: 3}
    return constant % 256 + 512 if 4096 <= constant <= 8192 else repeats_and_blocks.get(constant, constant)


class Sweep:
    """The plugin. It records one line for each test function."""

    def __init__(self, job):
        self.job = job
        self.results = Path(job["results"])
        self.cases_left = collections.Counter()
        self.open = {}

    def name(self, item):
        return f"{item.path.relative_to(self.job['root']).as_posix()}::{item.originalname}"

    def pytest_collection_modifyitems(self, items):
        done = set(self.job["skip"])
        wanted = self.job["only"] or [""]
        items[:] = [
            item
            for item in items
            if self.name(item) not in done and any(text in self.name(item) for text in wanted)
        ]
        self.cases_left.update(map(self.name, items))
        for function in {inspect.unwrap(item.function) for item in items if self.job["shrink"]}:
            function.__code__ = function.__code__.replace(co_consts=smaller(function.__code__.co_consts))

    def pytest_collectreport(self, report):
        if report.failed:
            print(
                f"cannot import {report.nodeid}: {report.longreprtext.splitlines()[-1]}", file=sys.__stderr__
            )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        from pto_inductor.report import explain

        result = self.result(item)
        if result["cause"]:
            pytest.skip("an earlier case failed")
        append_result(self.results, result | {"cause": "the interpreter died", "running": True})
        signal.signal(signal.SIGPROF, lambda *_: pytest.fail(f"over the time limit of {self.job['limit']} s"))
        signal.setitimer(
            signal.ITIMER_PROF, self.job["limit"]
        )  # processor time, so a busy machine is no cause
        started = time.process_time()
        try:
            with (
                explain() as report,
                warnings.catch_warnings(record=True) as caught,
                mock.patch.object(pytest, "raises", wraps=pytest.raises) as raises,
            ):
                warnings.simplefilter("always")
                return (yield)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            result["expects_error"] = result.get("expects_error") or raises.called
            result["seconds"] += time.process_time() - started
            result["launches"] += sum(kernel.launches for kernel in report.kernels)
            notes = [each.reason for each in report.fallbacks] + [str(each.message) for each in caught]
            result["notes"] = list(dict.fromkeys(result["notes"] + notes))[:5]

    def result(self, item):
        fresh = {"test": self.name(item), "cause": None, "launches": 0, "seconds": 0.0, "notes": []}
        return self.open.setdefault(self.name(item), fresh)

    def pytest_runtest_makereport(self, item, call):
        result = self.result(item)
        if call.excinfo and not result["cause"]:
            result["cause"] = f"{call.excinfo.typename}: {str(call.excinfo.value).strip()[:600]}"
            result["where"] = f"{call.excinfo.traceback[-1].path}:{call.excinfo.traceback[-1].lineno + 1}"
        if call.when != "teardown":
            return
        self.cases_left[result["test"]] -= 1
        if not self.cases_left[result["test"]]:
            if not (result["cause"] or result["launches"] or result["expects_error"]):
                result["cause"] = "launches no kernel"
            append_result(self.results, result)


def pytest_configure(config):
    config.addinivalue_line("markers", "soc: the chips that a vendor's test is for")
    config.pluginmanager.register(Sweep(json.loads(Path(os.environ["PTO_SWEEP_JOB"]).read_text())))


def sweep(options, root):
    """Runs pytest, and again after any test that kills it."""
    earlier = read_results(options.results)
    skip = {name for name, result in earlier.items() if options.failed and not result["cause"]}
    files = sorted(root.rglob("test_*.py"))
    if options.only and all("/" in text for text in options.only):
        files = [
            file for file in files if any(text.split("::")[0] in file.as_posix() for text in options.only)
        ]
    lines_before = len(options.results.read_text().splitlines()) if options.results.exists() else 0
    while files:
        with tempfile.TemporaryDirectory() as scratch:
            job = {"root": str(root), "results": str(options.results), "skip": sorted(skip)}
            Path(scratch, "job.json").write_text(
                json.dumps(job | {"only": options.only, "limit": options.limit, "shrink": options.shrink})
            )
            Path(scratch, "pytest.ini").touch()
            environment = os.environ | {
                "PTO_SWEEP_JOB": str(Path(scratch, "job.json")),
                "PYTHONPATH": os.pathsep.join(
                    filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])
                ),
                "PYTHONDONTWRITEBYTECODE": "1",
            }
            command = [sys.executable, "-m", "pto_inductor.cli", "run", "--target", options.target]
            command += ["--language", options.language]
            command += ["--no-check"] * options.no_check + ["-m", "pytest", "-p", Path(__file__).stem]
            command += [
                "-c",
                "pytest.ini",
                "--noconftest",
                "-p",
                "no:cacheprovider",
                "--import-mode=importlib",
            ]
            command += ["-qq", "--tb=no", "-rN", "--continue-on-collection-errors", "--disable-warnings"]
            subprocess.run([*command, *map(str, files)], cwd=scratch, env=environment, check=False)
        new = list(map(json.loads, options.results.read_text().splitlines()[lines_before:]))
        if not new or not new[-1].get("running") or new[-1]["test"] in skip:
            return
        skip |= {result["test"] for result in new}


def print_table(results):
    folders = collections.defaultdict(list)
    for name, result in sorted(results.items()):
        folders[name.split("/")[0]].append(result)
    failures = [result for folder in folders.values() for result in folder if result["cause"]]
    for result in failures:
        print(
            f"{result['test']}\n    {' | '.join(line.strip() for line in result['cause'].splitlines()[:3])}"
        )
    print("\n| Folder | Passed | Functions |\n|---|---:|---:|")
    for name, folder in folders.items():
        print(f"| `{name}` | {sum(not result['cause'] for result in folder)} | {len(folder)} |")
    passed = len(results) - len(failures)
    print(f"| All | {passed} ({passed / max(1, len(results)):.1%}) | {len(results)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="a checkout of hicann/pypto")
    parser.add_argument("--target", choices=("sim", "cpu"), default="sim")
    parser.add_argument(
        "--language", choices=("snapshot", "later"), default="snapshot", help="the checkout's revision"
    )
    parser.add_argument("--no-check", action="store_true", help="turn the simulator's checker off")
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="tests whose folder/file.py::name has TEXT")
    parser.add_argument("--failed", action="store_true", help="skip the tests that have already passed")
    parser.add_argument(
        "--shrink", action="store_true", help="for fa/: smaller sizes, so no longer unchanged"
    )
    parser.add_argument("--limit", type=int, default=300, help="CPU seconds for each case (default: 300)")
    parser.add_argument(
        "--results", type=Path, help="where results gather (default: one file for each target)"
    )
    parser.add_argument("--table", action="store_true", help="run nothing, and print the results so far")
    options = parser.parse_args()
    root = (options.checkout / TESTS).resolve()
    if not root.is_dir():
        parser.error(f"{root} does not exist: give the root of a hicann/pypto checkout")
    label = (
        f"{options.language}-{options.target}" + "-unchecked" * options.no_check + "-shrunk" * options.shrink
    )
    default = Path(tempfile.gettempdir(), f"pto-vendor-tests-{label}.jsonl")
    options.results = (options.results or default).resolve()
    options.results.touch()
    if not options.table:
        sweep(options, root)
    results = read_results(options.results).items()
    print_table(
        {name: result for name, result in results if any(text in name for text in options.only or [""])}
    )


if __name__ == "__main__":
    main()
