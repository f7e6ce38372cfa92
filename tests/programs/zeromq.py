"""One end of a ZeroMQ pattern, which checks each message it gets: zeromq.py TYPE bind|connect URL COUNT SIZE"""

import random
import sys

import zmq

kind, attach, url, count, size = sys.argv[1:]

with zmq.Context() as context, context.socket(getattr(zmq, kind)) as socket:
    getattr(socket, attach)(url)
    if kind == "SUB":
        socket.subscribe(b"")
    if kind == "XPUB":
        socket.recv()  # The subscription. A publisher drops whatever it sends before that.
    for number in range(int(count)):
        message = random.Random(number).randbytes(int(size))
        if kind in ("PUSH", "XPUB", "REQ"):
            socket.send(message)
        if kind in ("PULL", "SUB", "REQ", "REP") and socket.recv() != message:
            sys.exit(f"message {number} differs")
        if kind == "REP":
            socket.send(message)
