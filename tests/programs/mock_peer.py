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

NAME_PREFIX = "sidelane/1/"
HEADER_SIZE, RING_SIZE = 4096, 16 << 10
SEAL, MARKER = 1, 2
NONCE = b"a mock's nonce.."
GREETING_SIZE = 5
PATIENCE_SECONDS = 20


class Flags(enum.IntFlag):
    PAUSED, DRAINED, SEALED, LIVE, ENDED, CLOSED, LEFT = (1 << bit for bit in range(7))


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
        ("tcp_written", ctypes.c_uint64),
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


class Lane:
    """The dialler's side of a lane to whichever client seeks one for the server's port."""

    def __init__(self, port, size=HEADER_SIZE + 2 * RING_SIZE, seals=fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW):
        file = os.memfd_create("mock", os.MFD_ALLOW_SEALING)
        os.ftruncate(file, size)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
        self.memory = mmap.mmap(file, size)
        self.ours, self.theirs = (Side * 2).from_buffer(self.memory)
        self.ours.nonce = NONCE
        self.bell = socket.socket(socket.AF_UNIX)
        until(lambda: self.dial(port), "a client's rendezvous")
        socket.send_fds(self.bell, [b"\0"], [file])

    def dial(self, port):
        found = re.search(rf"@({NAME_PREFIX}\S+:{port})$", Path("/proc/net/unix").read_text(), re.MULTILINE)
        return found and self.bell.connect_ex("\0" + found[1]) == 0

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

    def is_hung_up(self):
        watch = select.poll()
        watch.register(self.bell, select.POLLRDHUP)
        return watch.poll(0)

    def their_ring(self):
        return self.memory[HEADER_SIZE + RING_SIZE :]


def accept(address, port):
    connection = socket.create_server((address, port)).accept()[0]
    connection.settimeout(PATIENCE_SECONDS)
    return connection


def switch(tcp, lane):
    lane.publish(Flags.PAUSED | Flags.DRAINED)
    until(lambda: lane.theirs.flags & Flags.SEALED, "a seal")
    assert tcp.recv(32)[16] == SEAL
    tcp.sendall(record(SEAL, os.geteuid()))
    lane.publish(Flags.SEALED | Flags.LIVE)


FAULTS = {
    "written-past-the-ring": lambda tcp, lane: setattr(lane.ours, "written", GREETING_SIZE + RING_SIZE + 1),
    "written-at-the-limit": lambda tcp, lane: setattr(lane.ours, "written", 2**64 - 1),
    "written-backwards": lambda tcp, lane: setattr(lane.ours, "written", 1),
    "consumed-the-unwritten": lambda tcp, lane: setattr(lane.ours, "consumed", 1 << 40),
    "payload-on-tcp": lambda tcp, lane: tcp.sendall(b"no record"),
    "unknown-record": lambda tcp, lane: tcp.sendall(record(99, 0)),
    "second-seal": lambda tcp, lane: tcp.sendall(record(SEAL, os.geteuid())),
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


def bad_file(address, port, fault):
    """Offers a memory file that the client must refuse untouched, then echoes on TCP."""
    tcp = accept(address, port)
    lane = Lane(port, **BAD_FILES[fault])
    lane.publish(Flags.PAUSED | Flags.DRAINED)
    until(lane.is_hung_up, "the file refused")
    assert not any(bytes(lane.theirs)), "the client wrote to the file"
    while payload := tcp.recv(1 << 16):
        tcp.sendall(payload)


def stranger(address, port):
    """Claims all that a peer could, but has no TCP socket to seal it with."""
    lane = Lane(port)
    lane.write(b"\0" * 100)
    lane.publish(Flags.PAUSED | Flags.DRAINED | Flags.SEALED | Flags.LIVE)
    until(lambda: lane.theirs.flags & Flags.LEFT or lane.is_hung_up(), "the client give up")
    assert not lane.theirs.flags & Flags.LIVE
    assert (lane.theirs.written, lane.theirs.consumed, any(lane.their_ring())) == (0, 0, False)


def other_user(address, port):
    """Seals the lane in the name of another user than the one who offered it."""
    tcp = accept(address, port)
    lane = Lane(port)
    lane.publish(Flags.PAUSED | Flags.DRAINED)
    until(lambda: lane.theirs.flags & Flags.SEALED, "a seal")
    tcp.sendall(record(SEAL, os.geteuid() + 1))
    lane.publish(Flags.SEALED)
    until(lane.is_hung_up, "the lane refused")


def vanish(address, port):
    """Leaves a live lane, with a marker that gives no reason."""
    tcp = accept(address, port)
    lane = Lane(port)
    switch(tcp, lane)
    until(lambda: lane.theirs.flags & Flags.LIVE, "a live lane")
    tcp.sendall(record(MARKER, 0))
    lane.bell.close()
    until(lambda: lane.theirs.flags & Flags.LEFT, "a hand-back")
    tcp.shutdown(socket.SHUT_WR)
    while tcp.recv(1 << 16):
        pass


def shrinker(address, port):
    """Takes the server's memory file as a client would, and fails to shrink it."""
    tcp = socket.create_connection((address, port))
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("\0{}{}:{}-{}:{}".format(NAME_PREFIX, *tcp.getsockname(), address, port))
    listener.listen()
    listener.settimeout(PATIENCE_SECONDS)
    _, [file], _, _ = socket.recv_fds(listener.accept()[0], 16, 1)
    try:
        os.ftruncate(file, 0)
    except PermissionError:
        return
    sys.exit("the memory file shrank")


if __name__ == "__main__":
    role, address, port, *fault = sys.argv[1:]
    roles = {
        role.__name__.replace("_", "-"): role for role in (server, bad_file, stranger, other_user, vanish, shrinker)
    }
    roles[role](address, int(port), *fault)
