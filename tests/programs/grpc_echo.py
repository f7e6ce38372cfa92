"""An echo over gRPC: grpc_echo.py serve TARGET, or call TARGET COUNT SIZE, which prints the calls a second."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc


def serve(target):
    echo = grpc.unary_unary_rpc_method_handler(lambda request, context: request)
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("test", {"Echo": echo})])
    server.add_insecure_port(target)
    server.start()
    server.wait_for_termination()


def call(target, count, size):
    with grpc.insecure_channel(target) as channel:
        echo, message = channel.unary_unary("/test/Echo"), os.urandom(int(size))
        assert echo(b"") == b""
        start = time.monotonic()
        for _ in range(int(count)):
            assert echo(message) == message
        print(int(count) / (time.monotonic() - start))


{"serve": serve, "call": call}[sys.argv[1]](*sys.argv[2:])
