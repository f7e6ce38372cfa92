"""An echo server for one connection, which waits in select: select_echo.py PORT"""

import select
import socket
import sys

with socket.create_server(("0.0.0.0", int(sys.argv[1]))) as listener, listener.accept()[0] as peer:
    peer.setblocking(False)
    unsent, is_open = b"", True
    while is_open or unsent:
        readable, writable, _ = select.select([peer] * is_open, [peer] * bool(unsent), [])
        if writable:
            unsent = unsent[peer.send(unsent) :]
        if readable:
            data = peer.recv(1 << 16)
            unsent, is_open = unsent + data, bool(data)
