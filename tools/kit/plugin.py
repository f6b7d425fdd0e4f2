"""A pytest plugin that fits the project's tests to a host with only torch and pytest."""

from __future__ import annotations

import re
from collections.abc import Generator
from importlib.util import find_spec
from typing import Any

import pytest

_OPTIONAL = {"matplotlib", "monarch", "numpy", "opentelemetry", "psutil", "ray", "transformers"}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("timeout", "pytest-timeout's; the kit has limits of its own")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "timeout: pytest-timeout's; the kit has limits of its own")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Keeps what the Soft-RoCE guest runs, and the tests of torch, whose version here is likely to be new to us."""
    items[:] = [item for item in items if "torch" in item.path.name or not item.get_closest_marker("host_only")]


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport() -> Generator[None, Any, None]:
    _skip_for_missing_module((yield).get_result())


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report() -> Generator[None, Any, None]:
    _skip_for_missing_module((yield).get_result())


def _skip_for_missing_module(report: pytest.TestReport | pytest.CollectReport) -> None:
    """Also where the import failed in a test's other process."""
    text = report.longreprtext if report.failed else ""
    named = re.findall(r"^E +ModuleNotFoundError: No module named '(\w+)'", text, re.M)
    if re.search(r"^E +RuntimeError: Numpy is not available", text, re.M):  # from torch
        named.append("numpy")
    if missing := [name for name in named if name in _OPTIONAL and not find_spec(name)]:
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"{missing[0]} is not installed")
