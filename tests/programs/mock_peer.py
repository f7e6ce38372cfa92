"""Speaks the shm lane's protocol, well or badly: mock_peer.py ROLE ADDRESS PORT [FAULT]

The layouts are those of src/wire. It exits with 0 if the other end did what the role expects.
"""

import ctypes
import enum
import fcntl
import mmap
import os
import re
import select
import socket
import struct
import sys
import time
from pathlib import Path

NAME_PREFIX = "sidelane/2/"
HEADER_SIZE, RING_SIZE = 4096, 16 << 10
SEAL, MARKER = 1, 2
NONCE = b"a mock's nonce.."
GREETING_SIZE = 5
PATIENCE_SECONDS = 20
SO_COOKIE = 57


class Flags(enum.IntFlag):
    SHOWN, DRAINED, SEALED, LIVE, HALF_CLOSED, ENDING, LEFT = (1 << bit for bit in range(7))
    SEALING = 1 << 10


class Side(ctypes.Structure):
    _fields_ = (
        ("written", ctypes.c_uint64),
        ("", ctypes.c_byte * 120),
        ("consumed", ctypes.c_uint64),
        ("", ctypes.c_byte * 120),
        ("waits", ctypes.c_uint32),
        ("", ctypes.c_byte * 124),
        ("flags", ctypes.c_uint32),
        ("reason", ctypes.c_uint32),
        ("nonce", ctypes.c_char * 16),
        ("tcp_read", ctypes.c_uint64),
        ("", ctypes.c_byte * 96),
    )


def until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        if time.monotonic() > deadline:
            sys.exit(f"never saw {what}")
        time.sleep(0.002)
    return result


def record(kind, value, nonce=NONCE):
    return struct.pack("<16sB7xQ", nonce, kind, value)


def mark(end):
    return struct.unpack("<Q", end.getsockopt(socket.SOL_SOCKET, SO_COOKIE, 8))[0] ^ os.fstat(end.fileno()).st_ino << 32


def ask_for_lane(port, ring_size=RING_SIZE):
    """Dials whichever client seeks a lane for the server's port. Gives the reply socket's id, and what comes by it."""

    def dial():
        found = re.search(rf"@({NAME_PREFIX}\S+:{port})$", Path("/proc/net/unix").read_text(), re.MULTILINE)
        return found and line.connect_ex("\0" + found[1]) == 0

    line, (own, box) = socket.socket(socket.AF_UNIX), socket.socketpair()
    until(dial, "a client's rendezvous")
    with box:
        socket.send_fds(line, [struct.pack("<I", ring_size)], [box.fileno()])
        identity = mark(box)
    own.settimeout(PATIENCE_SECONDS)
    return identity, socket.recv_fds(own, 1, 2)[1]


class Lane:
    """The dialler's side of a lane."""

    def __init__(self, port):
        self.identity, [self.file, bell] = ask_for_lane(port)
        self.bell = socket.socket(fileno=bell)
        self.memory = mmap.mmap(self.file, 0)
        self.ours, self.theirs = (Side * 2).from_buffer(self.memory)
        self.ours.nonce = NONCE

    def ring_bell(self):
        # The other end may have hung up already.
        try:
            self.bell.send(b"\0")
        except ConnectionError:
            return

    def publish(self, flags):
        self.ours.flags |= flags
        self.ring_bell()

    def write(self, payload):
        self.memory[HEADER_SIZE : HEADER_SIZE + len(payload)] = payload
        self.ours.written = len(payload)
        self.ring_bell()

    def their_ring(self):
        return self.memory[HEADER_SIZE + RING_SIZE :]


def is_hung_up(bell):
    watch = select.poll()
    watch.register(bell, select.POLLRDHUP)
    return watch.poll(0)


def accept(address, port):
    connection = socket.create_server((address, port)).accept()[0]
    connection.settimeout(PATIENCE_SECONDS)
    return connection


def switch(tcp, lane):
    lane.publish(Flags.SHOWN | Flags.DRAINED)
    until(lambda: lane.theirs.flags & Flags.SEALED, "a seal")
    assert tcp.recv(32)[16] == SEAL
    lane.publish(Flags.SEALING)
    tcp.sendall(record(SEAL, lane.identity))
    lane.publish(Flags.SEALED | Flags.LIVE)


FAULTS = {
    "written-past-the-ring": lambda tcp, lane: setattr(lane.ours, "written", GREETING_SIZE + RING_SIZE + 1),
    "written-at-the-limit": lambda tcp, lane: setattr(lane.ours, "written", 2**64 - 1),
    "written-backwards": lambda tcp, lane: setattr(lane.ours, "written", 1),
    "consumed-the-unwritten": lambda tcp, lane: setattr(lane.ours, "consumed", 1 << 40),
    "payload-on-tcp": lambda tcp, lane: tcp.sendall(b"no record"),
    "unknown-record": lambda tcp, lane: tcp.sendall(record(99, 0)),
    "second-seal": lambda tcp, lane: tcp.sendall(record(SEAL, lane.identity)),
    "marker-with-another-nonce": lambda tcp, lane: tcp.sendall(record(MARKER, GREETING_SIZE, bytes(16))),
    "marker-that-skips-bytes": lambda tcp, lane: tcp.sendall(record(MARKER, 1 << 40)),
}


def server(address, port, fault):
    """Echoes a greeting on the lane, commits the fault once the client has read it, and expects a reset."""
    tcp = accept(address, port)
    lane = Lane(port)
    switch(tcp, lane)
    until(lambda: lane.theirs.written == GREETING_SIZE, "the greeting")
    lane.ours.consumed = GREETING_SIZE
    lane.write(lane.their_ring()[:GREETING_SIZE])
    until(lambda: lane.theirs.consumed == GREETING_SIZE, "the echo read")
    FAULTS[fault](tcp, lane)
    lane.ring_bell()
    try:
        while tcp.recv(1 << 16):
            pass
    except ConnectionResetError:
        return
    sys.exit("the connection ended without a reset")


BAD_FILES = {
    "unsealed": {"seals": 0},
    "sealed-against-growth-only": {"seals": fcntl.F_SEAL_GROW},
    "no-rings": {"size": HEADER_SIZE},
    "odd-rings": {"size": HEADER_SIZE + 6 * RING_SIZE},
    "huge-rings": {"size": HEADER_SIZE + (1 << 30)},
}


def echo(tcp):
    while payload := tcp.recv(1 << 16):
        tcp.sendall(payload)


def deliver_file(box, size=HEADER_SIZE + 2 * RING_SIZE, seals=fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW):
    """Gives the memory of the listener's side, and its bell."""
    file, (own, bell) = os.memfd_create("mock", os.MFD_ALLOW_SEALING), socket.socketpair()
    os.ftruncate(file, size)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
    with bell:
        socket.send_fds(box, [b"\0"], [file, bell.fileno()])
    return mmap.mmap(file, size), own


def bad_file(address, port, fault):
    """As a client, delivers a memory file that the server must refuse untouched. Then it echoes on TCP."""
    tcp = socket.create_connection((address, port))
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("\0{}{}:{}-{}:{}".format(NAME_PREFIX, *tcp.getsockname(), address, port))
    listener.listen()
    listener.settimeout(PATIENCE_SECONDS)
    _, [box], _, _ = socket.recv_fds(listener.accept()[0], 4, 1)
    memory, bell = deliver_file(socket.socket(fileno=box), **BAD_FILES[fault])
    until(lambda: is_hung_up(bell), "the file refused")
    assert not any(memory[:HEADER_SIZE]), "the server wrote to the file"
    echo(tcp)


def bad_size(address, port, size):
    """Asks for rings that the client must refuse, then echoes on TCP."""
    tcp = accept(address, port)
    assert ask_for_lane(port, int(size))[1] == [], "the client made the lane"
    echo(tcp)


def stranger(address, port):
    """Claims all that a peer could, but has no TCP socket to seal it with."""
    lane = Lane(port)
    lane.write(b"\0" * 100)
    lane.publish(Flags.SHOWN | Flags.DRAINED | Flags.SEALED | Flags.LIVE)
    until(lambda: lane.theirs.flags & Flags.LEFT or is_hung_up(lane.bell), "the client give up")
    assert not lane.theirs.flags & Flags.LIVE
    assert (lane.theirs.written, lane.theirs.consumed, any(lane.their_ring())) == (0, 0, False)


def other_box(address, port):
    """Seals the lane in the name of another reply socket than the one that brought it."""
    tcp = accept(address, port)
    lane = Lane(port)
    lane.publish(Flags.SHOWN | Flags.DRAINED)
    until(lambda: lane.theirs.flags & Flags.SEALED, "a seal")
    tcp.sendall(record(SEAL, lane.identity + 1))
    lane.publish(Flags.SEALED)
    until(lambda: is_hung_up(lane.bell), "the lane refused")


def vanish(address, port):
    """Leaves a live lane, and gives no reason."""
    tcp = accept(address, port)
    lane = Lane(port)
    switch(tcp, lane)
    until(lambda: lane.theirs.flags & Flags.LIVE, "a live lane")
    lane.publish(Flags.LEFT)
    lane.bell.close()
    until(lambda: lane.theirs.flags & Flags.LEFT, "a hand-back")
    tcp.shutdown(socket.SHUT_WR)
    while tcp.recv(1 << 16):
        pass


def shrinker(address, port):
    """Takes the client's memory file, and fails to shrink it."""
    with accept(address, port):
        file = Lane(port).file
    try:
        os.ftruncate(file, 0)
    except PermissionError:
        return
    sys.exit("the memory file shrank")


if __name__ == "__main__":
    role, address, port, *fault = sys.argv[1:]
    known = server, bad_file, bad_size, stranger, other_box, vanish, shrinker
    roles = {role.__name__.replace("_", "-"): role for role in known}
    roles[role](address, int(port), *fault)
