"""Use the OpenAI Agents SDK's E2B session as an agent's tools do: commands, files, a terminal, pause and resume."""

import asyncio
import io
import re
from pathlib import Path

from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest
from agents.sandbox.entries import File
from e2b import AsyncSandbox


async def main():
    client = E2BSandboxClient()
    manifest = Manifest(entries={"words.txt": File(content=b"pear\napple\n")})
    options = E2BSandboxClientOptions(sandbox_type="e2b", pause_on_exit=True)
    session = await client.create(manifest=manifest, options=options)
    try:
        async with session:
            await session.write(Path("more.txt"), io.BytesIO(b"fig\n"))
            result = await session.exec("sort words.txt more.txt > sorted.txt; pwd; exit 3")
            print("command:", result.exit_code, result.stdout)
            print("file:", (await session.read(Path("sorted.txt"))).read())

            update = await session.pty_exec_start("tty", tty=True)
            screen, typed = update.output, "exit 5\n"
            while update.process_id is not None:
                update = await session.pty_write_stdin(session_id=update.process_id, chars=typed)
                screen, typed = screen + update.output, ""
            print("terminal:", update.exit_code, re.findall(rb"/dev/pts/\d+", screen))

            saved = await session.persist_workspace()
        print("on exit:", (await AsyncSandbox.get_info(session.state.sandbox_id)).state.value)

        async with await client.resume(session.state) as resumed:
            print("resumed:", (await resumed.exec("rm -v sorted.txt")).stdout)
            await resumed.hydrate_workspace(saved)
            print("restored:", (await resumed.read(Path("sorted.txt"))).read())
    finally:
        await AsyncSandbox.kill(session.state.sandbox_id)


asyncio.run(main())
