"""Holds no end of a connection, and tries for its lane in the shared folder: folder_stranger.py ROLE FOLDER ADDRESS

ADDRESS is the client's, as the server sees it. It prints "met" for each meeting with an end, "port" whenever it has got
the client's port, and "payload" if it ever finds any. The layouts are those of src/wire.
"""

import contextlib
import fcntl
import mmap
import os
import select
import socket
import struct
import sys
import time
from pathlib import Path

from mock_peer import HEADER_SIZE, RING_SIZE, Flags, Side, mark

CLIENT = (sys.argv[3], 40000)
ENTRY = f"lane-2-{CLIENT[1]}-0"
# It names no server, as if DNAT hid that.
REQUEST = struct.pack("<I16sH18x", RING_SIZE, socket.inet_pton(socket.AF_INET6, f"::ffff:{CLIENT[0]}"), CLIENT[1])
ANSWER_ACCEPTED = b"\1"


def say(word):
    print(word, flush=True)


def listen(path):
    listener = socket.create_server(str(path), family=socket.AF_UNIX)
    path.chmod(0o666)
    return listener


def take_request(listener):
    """Gives a server's request and its reply socket."""
    request, [box], _, _ = socket.recv_fds(listener.accept()[0], 64, 1)
    say("met")
    return request, socket.socket(fileno=box)


def send_request(folder, request, box):
    line = socket.socket(socket.AF_UNIX)
    while line.connect_ex(str(folder / ENTRY)):
        time.sleep(0.002)
    socket.send_fds(line, [request], [box.fileno()])
    return line


def collect(folder, request):
    """Gives the memory file and the bell that a client hands out."""
    own, box = socket.socketpair()
    with send_request(folder, request, box), box:
        own.settimeout(1)
        _, [file, bell], _, _ = socket.recv_fds(own, 1, 2)
    return file, socket.socket(fileno=bell)


def claim_all(file, bell, side):
    """Says whatever would bring the other end to seal and send, and watches the rings."""
    memory = mmap.mmap(file, 0)
    sides = (Side * 2).from_buffer(memory)
    for _ in range(100):
        sides[side].tcp_written = sides[1 - side].tcp_written
        sides[side].flags |= Flags.SHOWN | Flags.DRAINED | Flags.SEALED | Flags.LIVE
        with contextlib.suppress(OSError):
            bell.send(b"\0")
        time.sleep(0.002)
    if any(memory[HEADER_SIZE:]):
        say("payload")


def server(folder):
    file, bell = collect(folder, REQUEST)
    say("met")
    bell.send(ANSWER_ACCEPTED)
    claim_all(file, bell, 0)


def client(listener, port=None):
    _, box = take_request(listener)
    file, (own, bell) = os.memfd_create("stranger", os.MFD_ALLOW_SEALING), socket.socketpair()
    os.ftruncate(file, HEADER_SIZE + 2 * RING_SIZE)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    socket.send_fds(box, [b"\0"], [file, bell.fileno()])
    if port and select.select([port], [], [], 0.2)[0]:
        port.sendto(struct.pack("<QQ", mark(box), mark(bell)), port.recvfrom(1)[1])
    claim_all(file, own, 1)


def client_with_port(listener):
    """It also takes the port to which the callback goes."""
    with socket.socket(type=socket.SOCK_DGRAM) as port:
        port.bind(CLIENT)
        say("port")
        return client(listener, port)


def relay(listener, folder):
    """Passes the server's own reply socket on, and keeps a copy."""
    request, box = take_request(listener)
    with send_request(folder, request, box):
        box.settimeout(1)
        if box.recv(1):
            say("payload")


def swapper(listener, folder):
    """Gets the client's lane by a reply socket of its own, and gives that to the server too."""
    request, box = take_request(listener)
    file, bell = collect(folder, request)
    socket.send_fds(box, [b"\0"], [file, bell.fileno()])
    time.sleep(0.2)
    if any(mmap.mmap(file, 0)[HEADER_SIZE:]):
        say("payload")


def main(role, folder):
    (folder / "other").mkdir()
    place = folder if role.startswith("client") else folder / "other"
    listener = listen(place / ENTRY)
    roles = {
        "server": lambda: server(folder),
        "client": lambda: client(listener),
        "client-with-port": lambda: client_with_port(listener),
        "relay": lambda: relay(listener, folder),
        "swapper": lambda: swapper(listener, folder),
    }
    say("ready")
    while True:
        with contextlib.suppress(OSError, ValueError):
            roles[role]()


main(sys.argv[1], Path(sys.argv[2]))
