"""One thread sends large buffers, and another short messages between them. The reader checks each thread's bytes.

Usage: two_writers.py listen|connect ADDRESS PORT SIZE COUNT
"""

import random
import socket
import sys
import threading
import time

SHORT, LARGE = bytes(range(50)), bytes(range(128, 241))
side, address, *numbers = sys.argv[1:]
port, size, count = map(int, numbers)
block = bytearray(LARGE * (size // len(LARGE)))


def beat(connection, is_done):
    while not is_done.is_set():
        connection.sendall(SHORT)
        time.sleep(0.0003)


def write(connection):
    is_done = threading.Event()
    thread = threading.Thread(target=beat, args=(connection, is_done))
    thread.start()
    for _ in range(count):
        connection.sendall(block)
    is_done.set()
    thread.join()
    connection.shutdown(socket.SHUT_WR)
    while connection.recv(size):
        pass


def read(connection):
    buffer, received = bytearray(size), bytearray()
    while length := connection.recv_into(buffer):
        received += memoryview(buffer)[:length]
        # A short send takes its quickest way when it follows an answer.
        if length > len(SHORT) and random.random() < 0.5:
            connection.sendall(b"!")
    assert received.translate(None, SHORT) == block * count, "the large buffers differ"
    beats = received.translate(None, LARGE)
    assert beats == SHORT * max(1, len(beats) // len(SHORT)), "the short messages differ"


if side == "listen":
    read(socket.create_server((address, port)).accept()[0])
else:
    write(socket.create_connection((address, port)))
