"""An echo server for one connection, which loads scikit-learn once that has begun: learner.py PORT"""

import importlib
import socket
import sys

with socket.create_server(("0.0.0.0", int(sys.argv[1]))) as listener, listener.accept()[0] as peer:
    peer.sendall(peer.recv(1))
    importlib.import_module("sklearn.cluster").KMeans(2).fit([[0], [1], [8], [9]])
    while data := peer.recv(1 << 16):
        peer.sendall(data)
