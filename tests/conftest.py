"""Gives each test a `bed`, once for each lane, or only for those named by `@pytest.mark.lanes` or by its own table.

`@pytest.mark.variants` adds beds on which the same test runs with no options, or under churn.
`@pytest.mark.cards` adds the model card, as written and in the variants that it names.
`@pytest.mark.siw` adds the lab with soft iWARP.
"""

import contextlib
import inspect
import itertools
from collections import defaultdict

import pytest

from harness import CARDS, LANES, Lab, NotOnLane, Variant, open_bed, staged
from harness.variants import CHURN_SEED, churn_seed

# With no options a busy machine can delay a switch. Churn keeps a third of the connections on TCP on purpose, and a
# short one may miss its lane too: a test that misses every other time then fails once in a million runs.
TRIES_FOR_A_LANE = {"default": 3, "churn": 20}
# --quick runs one test in so many.
QUICK_STEP = 8
QUICK_STEP_IN_LAB = 40
# The first profile of the model card runs every such test, and each of the others one in so many.
CARD_STEP = 12
# Of the tests of one function that are marked for siw, one in so many runs there.
SIW_STEP = 6
SIW = "rdma_siw"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run a share of each test file, and no slow test")
    parser.addoption("--all-cards", action="store_true", help="run every profile of the model card, and siw, in full")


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
    lane, _, variant = request.param.partition("-")
    marker = request.node.get_closest_marker("card_settings")
    with open_bed(lane, lab, stage, Variant(variant), churn_seed(request.node.name), marker and marker.kwargs) as bed:
        yield bed


def pytest_generate_tests(metafunc):
    tables = (marker.args[0] for marker in metafunc.definition.iter_markers("parametrize"))
    if "bed" in metafunc.fixturenames and not any("bed" in names for names in tables):
        marker = metafunc.definition.get_closest_marker("lanes")
        variants = [name for marker in metafunc.definition.iter_markers("variants") for name in marker.args]
        cards = metafunc.definition.get_closest_marker("cards")
        if cards and not metafunc.definition.get_closest_marker("no_card"):
            profiles = [card for card in CARDS if card != cards.kwargs.get("but")]
            variants += [f"{card}-{name}".rstrip("-") for card in profiles for name in cards.args or [""]]
        if metafunc.definition.get_closest_marker("siw"):
            variants.append(SIW)
        metafunc.parametrize("bed", [*(marker.args if marker else LANES), *variants], indirect=True)


def bed_name(item):
    return item.callspec.params.get("bed", "") if hasattr(item, "callspec") else ""


def is_in_lab(item):
    return bed_name(item).startswith("rdma")


def quick_share(items):
    """Takes tests at even steps from each file: from those on each native bed, and from those in the lab."""
    groups = defaultdict(list)
    for item in items:
        if not item.get_closest_marker("slow"):
            groups[item.path, "lab" if is_in_lab(item) else bed_name(item)].append(item)
    return [
        item
        for (_, bed), group in groups.items()
        for item in group[:: QUICK_STEP_IN_LAB if bed == "lab" else QUICK_STEP]
    ]


def card_share(items):
    """Leaves out most tests on siw and the later profiles. Each starts its steps at another place in each file."""
    places = defaultdict(itertools.count)

    def is_kept(item):
        card = bed_name(item).partition("-")[0]
        if card == SIW and item.get_closest_marker("siw"):
            return next(places[item.function, SIW]) % SIW_STEP == 0
        if card not in CARDS[1:] or not item.get_closest_marker("cards") or item.get_closest_marker("no_card"):
            return True
        return next(places[item.path, bed_name(item)]) % CARD_STEP == CARDS.index(card) - 1

    return list(filter(is_kept, items))


def keep_only(config, items, share):
    config.hook.pytest_deselected(items=list(set(items) - set(share)))
    items[:] = share


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The native tests come first, since they give their verdict in a fraction of the time."""
    if not config.getoption("--all-cards"):
        keep_only(config, items, card_share(items))
    if config.getoption("--quick"):
        keep_only(config, items, quick_share(items))
    # A slow test that starts last would leave the other worker idle.
    items.sort(key=lambda item: not (item.get_closest_marker("slow") and not is_in_lab(item)))
    items.sort(key=lambda item: (is_in_lab(item), bed_name(item).startswith(SIW)))
    for item in items:
        if "-" in bed_name(item):
            item.add_marker("variant")
        if "-churn" in bed_name(item):
            item.add_marker("churn")


def pytest_pyfunc_call(pyfuncitem):
    """Where chance decides the path, every try must give the right result, and one must prove the lane."""
    bed = pyfuncitem.funcargs.get("bed")
    if not bed or bed.variant is Variant.AS_WRITTEN:
        return None
    kind = "churn" if bed.variant.has_churn else "default"
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    # Properties travel with the report, and so reach the summary from xdist's workers too.
    pyfuncitem.user_properties.append(("kind", kind))
    for _ in range(TRIES_FOR_A_LANE[kind] - 1):
        try:
            pyfuncitem.obj(**arguments)
        except NotOnLane as miss:
            pyfuncitem.user_properties.append(("retry", str(miss)))
            bed.start_over()
        else:
            return True
    pyfuncitem.obj(**arguments)
    return True


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    if report.when == "call" and report.failed and "bed" in item.funcargs:
        report.sections.append(("commands and reports", item.funcargs["bed"].describe()))
        if item.funcargs["bed"].variant.has_churn:
            report.sections.append(("seed", f"CHURN_SEED={CHURN_SEED} pytest '{item.nodeid}'"))


def recorded(report, name):
    return [value for key, value in report.user_properties if key == name]


def retry_summary(kind, reports):
    tried = {report.nodeid: recorded(report, "retry") for report in reports if kind in recorded(report, "kind")}
    retried = {test: misses for test, misses in sorted(tried.items()) if misses}
    if tried:
        yield f"Retries on {kind} beds: {sum(map(len, retried.values()))}, in {len(retried)} of {len(tried)} tests"
    for test, misses in retried.items():
        yield f"  {len(misses)} {test}: {misses[-1]}"


def pytest_terminal_summary(terminalreporter):
    """Prints what tests recorded under the name "summary", and the retries."""
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    for report in reports:
        for text in recorded(report, "summary"):
            terminalreporter.write_line(text)
    for kind in TRIES_FOR_A_LANE:
        for line in retry_summary(kind, reports):
            terminalreporter.write_line(line)
