"""The model card does what a real provider does, and each profile has its card's ways."""

import re
import subprocess

import pytest

from harness import CARDS, MIB, ROOT, Mode
from harness.workloads import PROBE, talk, ttcp


def on_card(profile, *command):
    return subprocess.run([ROOT / "tests/card/run", profile, *command], capture_output=True, text=True, timeout=60)


def check_verbs(profile):
    return on_card(profile, ROOT / "target/tests/verbs-check", "127.0.0.1", "7000")


@pytest.mark.lanes("rdma")
def test_a_verbs_program_gives_the_same_results_on_the_model_as_on_soft_roce(bed):
    real = bed.server.run(f"verbs-check {bed.address} {bed.port}", Mode.PLAIN).stdout
    model = check_verbs("mlx5")
    assert "stopping" in real
    assert (model.returncode, model.stdout, model.stderr) == (0, real, "")


@pytest.mark.parametrize(
    ("profile", "complaint"),
    [
        ("mlx5_39", "bind can overwrite the heap"),
        ("irdma", "a bind on a card that has no windows"),
        ("bnxt_re", "!region || !window: Operation not supported"),
    ],
)
def test_a_profile_without_sound_windows_shows_their_use(profile, complaint):
    assert complaint in check_verbs(profile).stderr


@pytest.mark.parametrize(("profile", "opcodes"), [("irdma", {128, 129}), ("irdma_44", {128}), ("irdma_39", {129})])
def test_old_releases_of_irdma_give_sends_and_writes_one_opcode(profile, opcodes):
    found = re.findall(r"opcode (\d+), \d+ bytes, immediate 7", check_verbs(profile).stdout)
    assert set(map(int, found)) == opcodes


@pytest.mark.parametrize("profile", ["hfi1", "mana"])
def test_a_card_that_ignores_inline_data_wants_a_key_for_it(profile):
    assert "inline data\n  a: request 0, status 4\n" in check_verbs(profile).stdout


def test_the_iwarp_profile_refuses_immediate_data():
    assert "an operation that not every iWARP device has" in check_verbs("iwarp").stderr


def test_an_unknown_profile_is_refused_with_the_known_ones():
    refusal = on_card("mlx6", "true")
    assert refusal.returncode == 2
    assert f"no profile 'mlx6'; there are: {' '.join(CARDS)}" in refusal.stderr


@pytest.mark.lanes(*CARDS)
def test_every_card_moves_short_messages_whole(bed):
    turns, size = 2000, 64
    talk(
        bed,
        f"answer times {turns} recv {size} send {size} done eof",
        f"{PROBE} times {turns} send {size} recv {size} done",
    )
    bed.assert_on_lane(2 * turns * size)


@pytest.mark.lanes(*(card for card in CARDS if card != "iwarp"))
def test_every_card_with_immediate_data_moves_large_writes_by_zero_copy_with_kept_registrations(bed):
    count = 200
    for result in ttcp(bed, MIB, count):
        assert result["zcopy_share"] > 0.8
    bed.assert_on_lane(count * MIB)
    counts = bed.card_counts()
    assert (counts["binds"], counts["queue_pairs"]) == (0, 2)
    assert counts["registrations"] < 20
