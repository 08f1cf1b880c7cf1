"""What a connection costs while its request waits for room."""

import asyncio
import subprocess
import sys

import psutil

from stocktake.gateway.enrolment import Application, grant
from stocktake.gateway.files import write_files
from stocktake.gateway.tls import issue_gateway_certificate
from tests.gateway.harness import client_tls, new_authority

CONNECTIONS = 200
NEVER_READS = """
import asyncio, pathlib, sys
from aiohttp import web
from stocktake.gateway.listening import listening
from stocktake.gateway.tls import TlsFiles, server_context

async def wait(request):
    print(flush=True)
    await asyncio.Event().wait()

async def main():
    tls = server_context(TlsFiles(*map(pathlib.Path, sys.argv[1:])))
    async with listening([web.post("/", wait)], ("127.0.0.1", 0), tls) as server:
        print(server.sockets[0].getsockname()[1], flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


async def test_a_waiting_request_leaves_its_body_with_the_sender(tmp_path):
    authority = new_authority(tmp_path)
    own = issue_gateway_certificate(authority, [], tmp_path)
    write_files(tmp_path, grant(authority, Application("agent", "tenant"), None)[1])
    tls, writers = client_tls(tmp_path), []
    command = [sys.executable, "-c", NEVER_READS, own, own, tmp_path / "ca.crt"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            port = int(server.stdout.readline())
            before = psutil.Process(server.pid).memory_info().rss
            for _ in range(CONNECTIONS):
                writers.append((await asyncio.open_connection("127.0.0.1", port, ssl=tls))[1])
                writers[-1].write(
                    b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 9999999\r\n\r\n" + bytes(1 << 20)
                )
                await asyncio.to_thread(server.stdout.readline)
            grown = psutil.Process(server.pid).memory_info().rss - before
        finally:
            server.kill()
            for writer in writers:
                writer.transport.abort()
    assert grown < CONNECTIONS * (320 << 10)
