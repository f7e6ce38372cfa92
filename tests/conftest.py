"""Gives each test a `bed`, once for each lane, or only for those named by `@pytest.mark.lanes` or by its own table."""

import contextlib

import pytest

from harness import LANES, Lab, open_bed, staged


@pytest.fixture(scope="session")
def stage():
    with staged() as folder:
        yield folder


@pytest.fixture(scope="session")
def lab():
    with contextlib.closing(Lab()) as lab:
        yield lab


@pytest.fixture
def bed(request, stage, lab):
    with open_bed(request.param, lab, stage) as bed:
        yield bed


def pytest_generate_tests(metafunc):
    tables = (marker.args[0] for marker in metafunc.definition.iter_markers("parametrize"))
    if "bed" in metafunc.fixturenames and not any("bed" in names for names in tables):
        marker = metafunc.definition.get_closest_marker("lanes")
        metafunc.parametrize("bed", marker.args if marker else LANES, indirect=True)


def pytest_collection_modifyitems(items):
    """The native tests come first, since they give their verdict in a fraction of the time."""
    items.sort(key=lambda item: hasattr(item, "callspec") and item.callspec.params.get("bed") == "rdma")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    if report.when == "call" and report.failed and "bed" in item.funcargs:
        report.sections.append(("commands and reports", item.funcargs["bed"].describe()))


def pytest_terminal_summary(terminalreporter):
    """Prints what tests recorded under the name "summary"."""
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for text in (value for name, value in report.user_properties if name == "summary"):
            terminalreporter.write_line(text)
