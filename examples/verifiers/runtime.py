"""Use verifiers' E2B runtime as a rollout does: commands, files, a durable program and a live process."""

import asyncio

from verifiers.v1.runtimes import E2BConfig, provision_runtime


async def main():
    config = E2BConfig(image="python:3.13-bookworm", cpu=1, memory=0.5, allow=[])
    async with provision_runtime(config) as runtime:
        await runtime.write("data/words.txt", b"pear\napple\n")
        await runtime.prepare_execution([])  # Set-up is over: this cuts the sandbox off from the internet.

        result = await runtime.run(["sh", "-c", 'sort data/words.txt > sorted.txt; echo "$WHO in $PWD"'], {"WHO": "me"})
        print("command:", result.stdout.strip())
        print("file:", await runtime.read("sorted.txt"))

        result = await runtime.run_program(["sh", "-c", "echo out; echo err >&2; exit 3"], {})
        print("program:", result.exit_code, result.stdout.strip(), result.stderr.strip())

        process = await runtime.open_process(["cat"], {})
        await process.write(b"\xff\x00not text\n")
        echoed = b""
        while not echoed.endswith(b"\n"):
            echoed += await anext(process.stdout)
        await process.terminate()
        print("process:", echoed, await process.wait())


asyncio.run(main())
