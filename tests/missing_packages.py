"""A plugin for `--gpu`. A GPU machine may be offline and lack packages, so what needs one is skipped."""

import importlib.util
import re

import pytest

# The second form is for a package that a test has hidden in sys.modules.
NOT_FOUND = re.compile(r"ModuleNotFoundError: (?:No module named '|import of )(\w+)")


def skip_if_a_package_is_missing(report):
    if not report.failed:
        return report
    for package in NOT_FOUND.findall(report.longreprtext):
        if importlib.util.find_spec(package) is None:
            report.outcome = "skipped"
            report.longrepr = (report.fspath, 0, f"needs {package}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skip_if_a_package_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skip_if_a_package_is_missing((yield))
