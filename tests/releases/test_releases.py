"""Whatever was written against a release keeps working. Each folder here records one, and never changes.

Beside each rule file is what that release's `rules check --print` made of it.
"""

import re
import subprocess
import tomllib
from pathlib import Path

import pytest

from harness import KIB, LIBRARY, ROOT, Mode
from harness.workloads import PROBE, start_talk, talk, ttcp

pytestmark = pytest.mark.lanes("shm")
RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/interface.toml"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture
def release(folder, bed):
    for end in (bed.server, bed.client):
        end.write("rules.conf", "use both server * *:*\nuse both client * *:*\n")
    return tomllib.loads((folder / "interface.toml").read_text())


def sidelane(end, arguments, **options):
    return end.run(f"sidelane {arguments}", Mode.PLAIN, **options)


def keep_talking(bed):
    _, client = start_talk(bed, f"answer duplex {KIB} stop", f"{PROBE} post ready duplex {KIB} stop")
    bed.client.posted("ready")
    return client


def fields(record):
    nested = {f"{name}.{inner}" for name, value in record.items() if isinstance(value, dict) for inner in value}
    return {*record, *nested}


def test_every_flag_is_taken(bed, release):
    client = keep_talking(bed)
    for command in release["commands"]:
        assert "warning" not in sidelane(bed.client, command.format(pid=client.pid, port=bed.port)).stderr
    for port, (receiving, transmitting) in enumerate(release["ttcp"], start=bed.port + 1):
        receiver = bed.server.start(f"sidelane ttcp {receiving} --port {port} --json", Mode.PLAIN, port=port)
        host = bed.address6 if "-6" in transmitting else bed.address
        sent = sidelane(bed.client, f"ttcp {transmitting} -p {port} --json {host}").json()["bytes"]
        assert receiver.wait().json()["bytes"] > sent / 2


def test_every_variable_is_read(bed, release):
    for name, (good, bad) in release["variables"].items():
        assert sidelane(bed.client, "run true", env={name: good}).stderr == ""
        refusal = sidelane(bed.client, "run true", env={name: bad}, status=125).stderr
        assert name in refusal or bad in refusal
    for name in release["forcing_variables"]:
        verdict = sidelane(bed.client, "rules explain --program x client 192.0.2.1:80", env={name: ""}).stdout
        assert verdict.split()[0] == "sdp"


def test_every_field_of_a_report_line_is_there(bed, release):
    talk(bed, "answer eof", PROBE)
    [line] = bed.client.report()
    assert fields(line) >= set(release["fields"]["report"].split())


def test_every_field_of_ttcp_is_there(bed, release):
    assert all(fields(result) >= set(release["fields"]["ttcp"].split()) for result in ttcp(bed, KIB, 10))


def test_every_field_and_series_of_stat_is_there(bed, release):
    pid = keep_talking(bed).pid
    [row] = sidelane(bed.client, f"stat --json -p {pid}").json()
    assert fields(row) >= set(release["fields"]["stat"].split())
    metrics = sidelane(bed.client, f"stat --prometheus -p {pid}").stdout
    for name, labels in release["series"].items():
        sample = re.search(rf"^sidelane_connection_{name}{{(.*)}} \d+$", metrics, re.MULTILINE)[1]
        assert re.findall(r'(\w+)="', sample) == ["pid", "program", "local", "peer", *labels]


def test_every_reason_keeps_its_name_and_its_code(bed, release):
    codes = {name: int(code) for code, name in re.findall(r'(\d+), "(.+)"', (ROOT / "src/wire/reason.rs").read_text())}
    assert codes.items() >= release["reasons"].items()
    pid = bed.client.start("talk await never").pid
    for name in [*release["reasons"], "no-library", "untracked"]:
        assert sidelane(bed.client, f"stat --reason {name} -p {pid}").stderr == ""


def test_every_rule_file_means_what_it_did(bed, folder):
    files = sorted(folder.glob("*.conf"))
    assert files
    for file in files:
        printed = sidelane(bed.client, f"rules check --print {bed.client.write(file.name, file.read_text())}").stdout
        then = file.with_suffix(".printed").read_text().splitlines()
        settings = {line.split()[1] for line in then if line.startswith("set ")}
        now = [line for line in printed.splitlines() if not line.startswith("set ") or line.split()[1] in settings]
        assert now == then


def test_every_function_is_exported(folder):
    listing = subprocess.run(["nm", "-D", "--defined-only", "-j", LIBRARY], check=True, capture_output=True, text=True)
    assert set(listing.stdout.split()) >= set((folder / "exported-names.txt").read_text().split())
