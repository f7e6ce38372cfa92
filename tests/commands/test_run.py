"""`sidelane run` and the report file, as a user meets them."""

import re
import shlex

import pytest

from harness import MIB, Mode
from harness.workloads import talk


def test_run_puts_a_program_on_the_lane_and_reports_both_ends(bed):
    run = f"sidelane run --eager --lane {bed.lane} --report report --"
    scripts = f"recv {MIB} send 5 eof", f"send {MIB} recv 5"
    talk(bed, *scripts, (Mode.PLAIN, Mode.PLAIN), env={"SIDELANE_EAGER_WAIT": "5s"}, wrapper=run)
    bed.assert_on_lane(MIB)

    [server], [client] = bed.server.report(), bed.client.report()
    assert server["local"] == client["peer"] == f"{bed.address}:{bed.port}"
    assert server["peer"] == client["local"]
    assert sum(client["sent"].values()) == sum(server["received"].values()) == MIB
    assert sum(server["sent"].values()) == sum(client["received"].values()) == 5
    for end, line in ((bed.server, server), (bed.client, client)):
        assert (line["pid"], line["program"], line["reason"]) == (end.processes[0].pid, "talk", None)


@pytest.mark.lanes("shm")
@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("SIDELANE_EAGRE", "SIDELANE_EAGER"),
        ("SIDELANE_RINGSIZE", "SIDELANE_RING_SIZE"),
        ("SIDELANE_CONF", "SIDELANE_CONFIG"),
        ("SIDELANE_lane", "SIDELANE_LANE"),
        ("SIDELANE_REPORT_FILE", "SIDELANE_REPORT"),
    ],
)
def test_a_misspelt_variable_gets_a_warning_with_the_nearest_right_one(bed, typed, meant):
    warning = f"the variable `{typed}` is unknown, and is ignored; did you mean `{meant}`?"
    assert bed.client.run("sidelane run true", Mode.PLAIN, env={typed: "1"}).stderr == f"sidelane: warning: {warning}\n"
    assert warning in bed.client.run("sidelane doctor", Mode.PLAIN, env={typed: "1"}).stdout
    logged = bed.client.run(
        f"talk listen {bed.address} {bed.port}", env={typed: "1", "SIDELANE_LOG": "destination stderr"}
    )
    assert warning in logged.stderr


@pytest.mark.lanes("shm")
@pytest.mark.parametrize(
    ("rules", "is_futile"),
    [
        ("", True),
        ("set ring-size 1M", True),
        ("use tcp server * *:*\nuse tcp client * *:*", True),
        ("use tcp client * *:*\nuse both client curl *:80", True),
        ("use both client /usr/bin/curl *:*", True),
        ("use tcp client * *:22\nuse eager client * *:*", False),
    ],
)
def test_run_warns_of_a_rule_file_under_which_nothing_gets_a_lane(bed, rules, is_futile):
    run = bed.client.run(f"sidelane run --config {bed.client.write('rules', rules)} echo ran", Mode.PLAIN)
    assert (run.stdout, "can give a lane" in run.stderr) == ("ran\n", is_futile)


@pytest.mark.lanes("shm")
def test_ofeds_rule_file_is_read_after_the_others(bed):
    explain = "sidelane rules explain --program x client 192.0.2.1:80"
    files = ["/etc/ofed/libsdp.conf", "/etc/libsdp.conf", "/etc/sidelane.conf"]
    steps = [f"echo 'use sdp client * *:*' >{file}; {explain}" for file in files]
    script = "; ".join(["mount -t tmpfs etc /etc; mkdir /etc/ofed", *steps])
    verdicts = bed.client.shell(shlex.join(["unshare", "--map-root-user", "--mount", "sh", "-ec", script]))
    assert re.findall(r"^sdp by (\S+):1:", verdicts, re.MULTILINE) == files


@pytest.mark.lanes("shm")
def test_an_eager_rule_serves_its_port_and_spares_the_rest(bed):
    rules = "".join(f"use eager {role} * *:{bed.port}\nuse both {role} * *:*\n" for role in ("server", "client"))
    env = {
        "SIDELANE_CONFIG": bed.client.write("rules", rules),
        "SIDELANE_EAGER_WAIT": "5s",
        "SIDELANE_SWITCH_AGE": "9s",
    }
    for port in (bed.port, bed.port + 1):
        bed.forget_traffic()
        server = bed.server.start(
            f"talk listen {bed.address} {port} accept recv 9000 eof", Mode.LAZY, port=port, env=env
        )
        bed.client.run(f"talk connect {bed.address} {port} send 9000", Mode.LAZY, env=env)
        server.wait()
        (bed.assert_left_tcp if port == bed.port else bed.assert_on_tcp)(9000)
    assert [(line["lane"], line["reason"]) for line in bed.client.report()] == [("shm", None), ("tcp", "short-lived")]
