"""Holds both ends of a connection, and does what keeps it off a lane: provoke.py DEED PORT [OPTION]"""

import ctypes
import fcntl
import mmap
import os
import platform
import socket
import struct
import subprocess
import sys
import time

SOL_SIDELANE, SIDELANE_REPORT = 0x534C, 1
libc = ctypes.CDLL(None, use_errno=True)


def exchange(a, b):
    for sender, receiver in ((a, b), (b, a)):
        sender.sendall(b"x")
        assert receiver.recv(1) == b"x"


def await_reason(end, reason, meanwhile=lambda: None):
    while f'"reason":"{reason}"'.encode() not in end.getsockopt(SOL_SIDELANE, SIDELANE_REPORT, 1024):
        meanwhile()
        time.sleep(0.002)


def leave_bytes_unread(a, b):
    await_reason(a, "not-drained", lambda: (a.sendall(b"x"), b.sendall(b"x")))


def shut_down_at_once(a, b):
    a.shutdown(socket.SHUT_WR)
    await_reason(b, "half-closed", lambda: b.sendall(b"x"))


def write_past_libc(a, b):
    """glibc's own calls reach no hook, and this one writes eight bytes to any descriptor."""
    assert libc.eventfd_write(a.fileno(), ctypes.c_uint64(0)) == 0
    assert b.recv(8, socket.MSG_WAITALL) == bytes(8)
    await_reason(a, "untracked-io", lambda: exchange(a, b))


def lend_to_a_child(a, b):
    exchange(a, b)
    if not (child := os.fork()):
        exchange(a, b)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


RELAY = """
import socket
line = socket.socket(fileno=0)
_, [fd], _, _ = socket.recv_fds(line, 1, 1)
socket.send_fds(line, [b"x"], [fd])
line.recv(1)
assert socket.socket(fileno=fd).recv(1) == b"!"
"""


def pass_through_a_relay(a, b):
    """The relay lacks the library, and reads from its copy after the giver has had time for a lane."""
    while b'"lane":"shm"' not in a.getsockopt(SOL_SIDELANE, SIDELANE_REPORT, 1024):
        exchange(a, b)
    exchange(a, b)
    line, far_end = socket.socketpair()
    relay = subprocess.Popen([sys.executable, "-c", RELAY], stdin=far_end, env={})
    socket.send_fds(line, [b"x"], [a.fileno()])
    a.close()
    a = socket.socket(fileno=socket.recv_fds(line, 1, 1)[1][0])
    for _ in range(200):
        exchange(a, b)
        time.sleep(0.002)
    b.sendall(b"!")
    line.sendall(b"x")
    assert relay.wait(10) == 0


def take_turns(a, b):
    exchange(a, b)
    for _ in range(20):
        if not (child := os.fork()):
            exchange(a, b)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        exchange(a, b)


def poll_by_aio(a, b):
    exchange(a, b)
    io_setup, io_submit = {"x86_64": (206, 209), "aarch64": (0, 2)}[platform.machine()]
    context, poll = ctypes.c_ulong(), 5
    request = mmap.mmap(-1, 64)
    struct.pack_into("<16xHhIQ", request, 0, poll, 0, a.fileno(), 4)
    requests = ctypes.pointer(ctypes.pointer(ctypes.c_char.from_buffer(request)))
    assert libc.syscall(io_setup, ctypes.c_long(1), ctypes.byref(context)) == 0
    assert libc.syscall(io_submit, context, ctypes.c_long(1), requests) == 1


def send_urgent_data(a, b):
    exchange(a, b)
    a.send(b"!", socket.MSG_OOB)


def ask_for_signals(a, b):
    exchange(a, b)
    fcntl.fcntl(a, fcntl.F_SETFL, os.O_ASYNC)


def use_option(a, b):
    so_timestamp, tcp_inq, msg_zerocopy = 29, 36, 0x4000000
    exchange(a, b)
    {
        "SO_TIMESTAMP": lambda: a.setsockopt(socket.SOL_SOCKET, so_timestamp, 1),
        "SO_RCVLOWAT": lambda: [a.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, mark) for mark in (65536, 1)],
        "O_ASYNC": lambda: fcntl.fcntl(a, fcntl.F_SETFL, os.O_ASYNC),
        "MSG_ZEROCOPY": lambda: a.send(b"", msg_zerocopy),
        "TCP_INQ": lambda: a.setsockopt(socket.IPPROTO_TCP, tcp_inq, 1),
    }[sys.argv[3]]()
    exchange(a, b)


def exec_with_close_on_exec(a, b):
    exchange(a, b)
    os.execv("/bin/true", ["true"])


def fall_idle(a, b):
    for _ in range(8):
        a.sendall(bytes(16384))
        b.recv(16384, socket.MSG_WAITALL)
    await_reason(a, "idle")


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", int(sys.argv[2])))
    client = socket.create_connection(listener.getsockname())
    globals()[sys.argv[1]](client, listener.accept()[0])
