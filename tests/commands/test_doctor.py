"""`sidelane doctor` names each fault with its cure, and proves a lane to a waiting ttcp."""

import json
import re
import subprocess

import pytest

from harness import CARDS, MIB, ROOT, Mode
from harness.obstacles import BAD_RULES, RDMA_LIBRARIES


def doctor(bed, options="", wrapper="", status=0):
    return bed.client.run(f"{wrapper} sidelane doctor {options}", Mode.PLAIN, status=status).stdout


def test_it_proves_a_lane_to_a_waiting_ttcp(bed):
    receiver = bed.server.start(f"sidelane ttcp -r -s -p {bed.port}", Mode.PLAIN, port=bed.port)
    findings = doctor(bed, f"{bed.address} -p {bed.port}")
    receiver.wait()
    assert re.search(rf"ok +path .* to {bed.address}: {bed.lane}", findings)
    assert re.search(rf"ok +lane +{bed.lane} carried {MIB} bytes", findings)
    bed.assert_left_tcp(MIB)


@pytest.mark.lanes("rdma", "rdma_siw", *CARDS)
def test_it_proves_the_device_by_a_loop_back_lane(bed):
    assert re.search(r"ok +address .* rdma by .*; a loop-back lane carried 65536 bytes", doctor(bed))
    if bed.card:
        assert bed.card_counts()["bytes"] >= 65536


@pytest.mark.lanes("rdma")
def test_it_lists_the_device_and_its_addresses_and_finds_memlock_too_low(bed):
    findings = doctor(bed, wrapper="prlimit --memlock=65536", status=1)
    assert re.search(r"ok +device +rxe0 port 1: RoCE, link layer Ethernet, ACTIVE", findings)
    assert "198.51.100.2 on eth0: shm, and rdma by RoCE on rxe0" in findings
    assert "127.0.0.1 on lo: shm only" in findings
    assert re.search(r"FAULT memlock .*\n +cure: Raise `ulimit -l`", findings)


def test_an_rdma_port_that_is_down_is_not_taken_for_an_unfit_device(stage):
    # Soft-RoCE does not recover when its interface comes up again, so this takes a guest of its own.
    command = f"ip link set eth0 down; {stage}/sidelane doctor"
    findings = subprocess.run([ROOT / "tests/lab/lab", command], capture_output=True, text=True).stdout
    assert re.search(r"FAULT device .* DOWN, .*\n +cure: Check the cable", findings)
    assert re.search(r"FAULT address +198.51.100.1 .*\(link-down\).*\n +cure: The lane returns with the link", findings)
    assert "The device lacks" not in findings


@pytest.mark.lanes("shm")
def test_a_peer_without_the_library_is_a_fault_and_an_absent_one_is_a_note(bed):
    target = f"{bed.address} -p {bed.port}"
    assert re.search(r"note +lane +not tried.*\n +cure: Run `sidelane ttcp -r", doctor(bed, target))
    bed.server.start(f"sidelane ttcp -r -s --kernel -p {bed.port}", Mode.PLAIN, port=bed.port)
    assert re.search(r"FAULT lane .*\(no-answer\).*\n +cure: Run the peer", doctor(bed, target, status=1))


@pytest.mark.lanes("shm")
def test_missing_libraries_are_a_fault_when_rdma_is_asked_for(bed):
    findings = doctor(bed, "--lane rdma", f"hide.sh '{RDMA_LIBRARIES}'", status=1)
    assert re.search(r"FAULT verbs .*\n +cure: Install rdma-core", findings)


@pytest.mark.lanes("shm")
def test_a_bad_rule_is_a_fault(bed):
    bed.client.write("rules.conf", BAD_RULES)
    assert re.search(r"FAULT rules .*rules.conf:3:.*\n +cure: \w", doctor(bed, "--config rules.conf", status=1))


@pytest.mark.lanes("shm")
def test_json_has_the_same_findings_and_each_cure_with_its_cost(bed):
    options = f"--config {bed.client.write('rules.conf', BAD_RULES)}"
    text, result = doctor(bed, options, status=1), json.loads(doctor(bed, f"{options} --json", status=1))
    findings = result["findings"]
    grades = [(grade.lower(), subject) for grade, subject in re.findall(r"^(\w+) +(\w+)", text, re.MULTILINE)]
    assert [(finding["grade"], finding["subject"]) for finding in findings] == grades
    assert result["faults"] == sum(finding["grade"] == "fault" for finding in findings) > 0
    assert all(bool(finding["cure"] and finding["cost"]) == (finding["grade"] != "ok") for finding in findings)
    assert all(finding["text"] in text for finding in findings)
