"""Fetches /file once on each of many connections, and many times on a few: http_mix.py ADDRESS PORT SHORT LONG"""

import http.client
import sys

REQUESTS_ON_A_LONG_ONE = 100

address, (port, short, long) = sys.argv[1], map(int, sys.argv[2:])
for requests in ([1] * (short // long) + [REQUESTS_ON_A_LONG_ONE]) * long:
    connection = http.client.HTTPConnection(address, port)
    for _ in range(requests):
        connection.request("GET", "/file")
        response = connection.getresponse()
        assert (response.status, len(response.read()) > 0) == (200, True)
    connection.close()
