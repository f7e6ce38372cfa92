"""Programs written for AF_INET_SDP get a lane, whatever the rules say."""

import pytest

from harness import KIB, LIBRARY, MIB, Mode
from harness.workloads import number_after, qperf

ONLY_TCP = "use tcp server * *:*\nuse tcp client * *:*\n"


def tcp_rules(end):
    return {"SIDELANE_CONFIG": end.write("rules.conf", ONLY_TCP)}


def ported(bed, options, program="ported", mode=Mode.LAZY, address=None, env=lambda end: {}):
    """Gives the transmitter's and the receiver's lines of output."""
    arguments = f"{options} {address or bed.address} {bed.port}"
    receiver = bed.server.start(f"{program} -r {arguments}", mode, port=bed.port, env=env(bed.server))
    # The close waits a tenth of this for the receiver, and gives TCP what is unread then.
    transmitter = bed.client.run(
        f"{program} -t {arguments}", mode, env={"SIDELANE_STALL_TIME": "9s", **env(bed.client)}
    )
    return transmitter.stdout.splitlines(), receiver.wait().stdout.splitlines()


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
@pytest.mark.parametrize(
    ("program", "mode"), [("ported", Mode.LAZY), ("ported-linked", Mode.PLAIN)], ids=["preloaded", "linked"]
)
def test_a_ported_program_sends_every_byte_on_the_lane(bed, program, mode, ipv6):
    address, options = (bed.address6, "-6 -n 128") if ipv6 else (bed.address, "-n 128")
    _, received = ported(bed, options, program, mode, address, lambda end: {"SIDELANE_REPORT": "report"})
    assert received == [f"local {address}", f"received {MIB}"]
    bed.assert_on_lane(MIB, tcp_share=0)


def test_the_family_overrides_rules_that_say_tcp(bed):
    ported(bed, "-n 128", env=tcp_rules)
    bed.assert_on_lane(MIB, tcp_share=0)


@pytest.mark.lanes("shm")
def test_a_linked_program_may_be_preloaded_too(bed):
    ported(bed, "-n 128", "ported-linked", env=lambda end: {"LD_PRELOAD": str(end.stage / LIBRARY.name)})
    bed.assert_on_lane(MIB, tcp_share=0)


def test_the_zcopy_threshold_reads_back_as_set(bed):
    lines, _ = ported(bed, f"-z 0 -z 4096 -z {MIB} -z -1")
    default, *later = (int(line.removeprefix("threshold ")) for line in lines)
    assert later == [0, 4096, MIB, default]


@pytest.mark.lanes("rdma")
@pytest.mark.parametrize(
    ("size", "thresholds", "by_zcopy"),
    [(32 * KIB, "-z 16384", True), (MIB, "-z 0", False), (MIB, f"-z {MIB + 1}", False), (MIB, "-z 0 -z -1", True)],
    ids=["lowered", "off", "raised", "restored"],
)
def test_the_zcopy_threshold_decides_how_a_write_goes(bed, size, thresholds, by_zcopy):
    total = 4 * MIB
    ported(bed, f"{thresholds} -l {size} -n {total // size}")
    bed.assert_on_lane(total)
    [line] = bed.client.report()
    assert line["sent"]["zcopy"] > total / 2 if by_zcopy else line["sent"]["zcopy"] == 0


@pytest.mark.parametrize(("test", "size"), [("sdp_lat", KIB), ("sdp_bw", 64 * KIB)])
def test_qperf_runs_its_sdp_tests(bed, test, size):
    output = qperf(bed, Mode.LAZY, test, f"--msg_size {size} --time 1")
    bed.assert_on_lane(int(number_after("recv_bytes +=", output)), connections=2)


def test_java_converts_the_sockets_that_its_sdp_conf_names(bed):
    """The JDK makes a socket of family 27 and puts it over the first with dup2. It does so for IPv4 only."""
    size, turns = 64 * KIB, 8
    options = f"-Djava.net.preferIPv4Stack=true -Dcom.sun.sdp.conf={bed.server.write('sdp.conf', 'bind * *')}"
    command = f"java -Xint -XX:+UseSerialGC {options} -cp {bed.server.stage} Echo {bed.port}"
    server = bed.server.start(command, Mode.LAZY, port=bed.port, env=tcp_rules(bed.server))
    bed.client.run(f"talk connect {bed.address} {bed.port} {f'send {size} recv {size} ' * turns} shutdown eof")
    server.wait()
    bed.assert_on_lane(2 * size * turns)
