"""A script that runs a command between its request and its read still gets the answer, with no options."""

import shlex

import pytest

from harness import KIB, Mode

SIZE = 4 * KIB
ANSWER = "the answer"
# Echoes so many bytes, and closes: PORT TOTAL
SERVER = """
import socket, sys
peer, _ = socket.create_server(("", int(sys.argv[1]))).accept()
left = int(sys.argv[2])
while left and (data := peer.recv(min(left, 65536))):
    peer.sendall(data)
    left -= len(data)
peer.close()
"""


@pytest.mark.lanes("shm")
@pytest.mark.cards
@pytest.mark.parametrize("way", ["shell_exec", "proc_open"])
def test_php_reads_a_closed_servers_answer_after_a_command(bed, way):
    count = 20_000
    command = f"python3 -c {shlex.quote(SERVER)} {bed.port} {count * SIZE + len(ANSWER)}"
    server = bed.server.start(command, Mode.LAZY, port=bed.port)
    script = f"{bed.client.stage}/late-reader.php {way} {bed.address} {bed.port} {count} {SIZE}"
    client = bed.client.start(f"php --no-php-ini {script}", Mode.LAZY)
    server.wait()
    bed.client.write("go", "")
    assert client.wait().stdout == ANSWER
    bed.assert_left_tcp(2 * count * SIZE, tcp_share=0.5)
