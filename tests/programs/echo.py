"""An asyncio echo server for one connection: echo.py PORT"""

import asyncio
import sys


async def main(port):
    served = asyncio.Event()

    async def echo(reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
        writer.close()
        await writer.wait_closed()
        served.set()

    async with await asyncio.start_server(echo, "0.0.0.0", port):
        await served.wait()


asyncio.run(main(int(sys.argv[1])))
