"""bystander.py PORT: a TCP service that prints how many bytes each caller sends.

With a second port, it serves one caller, and claims by UDP to take that caller's iWARP lane there.
"""

import socket
import struct
import sys

PROBE, ANSWER, LISTENING = 1, 2, 3
WIRE_VERSION = 2


def listen_to_all(listener):
    while True:
        with listener.accept()[0] as caller:
            print(len(caller.recv(4096)), "bytes", flush=True)


def lie(listener, lane_port):
    caller, address = listener.accept()
    with caller, socket.socket(type=socket.SOCK_DGRAM) as voice:
        voice.settimeout(0.1)
        answers = 0
        for word in [PROBE, LISTENING] * 5:
            terms = listener.getsockname()[1], lane_port, 7, 0
            voice.sendto(struct.pack("<6sBBHHQQ", b"SLANEW", WIRE_VERSION, word, *terms), address)
            try:
                answers += voice.recv(64)[7] == ANSWER
            except TimeoutError:
                continue
        caller.recv(5, socket.MSG_WAITALL)
        print(answers, "answers")


with socket.create_server(("", int(sys.argv[1]))) as server:
    if sys.argv[2:]:
        lie(server, int(sys.argv[2]))
    else:
        listen_to_all(server)
