"""An asyncio echo server for one connection: echo.py [uvloop] PORT"""

import asyncio
import importlib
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


importlib.import_module(sys.argv[1] if len(sys.argv) > 2 else "asyncio").run(main(int(sys.argv[-1])))
