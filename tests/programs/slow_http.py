"""An HTTP server that answers each request after 10 to 30 ms, and closes: slow_http.py PORT"""

import random
import socketserver
import sys
import time


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        while self.rfile.readline().strip():
            pass
        time.sleep(random.uniform(0.010, 0.030))
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 3\r\n\r\nok\n")


socketserver.ThreadingTCPServer.request_queue_size = 128
socketserver.ThreadingTCPServer(("0.0.0.0", int(sys.argv[1])), Handler).serve_forever()
