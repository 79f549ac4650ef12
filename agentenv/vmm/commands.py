"""Run a command in a guest for the server's own purposes."""

from agentenv.errors import Invalid
from agentenv.guest import wire
from agentenv.vmm.channel import Channel

OUTPUT_BYTES_KEPT = 64 * 1024


async def run_script(channel: Channel, script: str, user: str | None = None) -> bytes:
    """Run it in a login shell and return the end of its output. Raises Invalid if it fails."""
    said = bytearray()
    with channel.handle() as handle:
        started = channel.ask(
            wire.Start(handle, wire.Command("/bin/bash", ["-l", "-c", script], {}), user), wire.Following
        )
        reading = channel.ask(wire.ReadOutput(handle), wire.Output)
        await started.answer()
        while True:
            output = await reading.answer()
            said += b"".join(data for _, data in output.chunks)
            del said[:-OUTPUT_BYTES_KEPT]
            if output.exit:
                break
            reading = channel.ask(wire.ReadOutput(handle), wire.Output)
    if output.exit.code:
        raise Invalid(f"`{script[:200]}` ended with status {output.exit.code}: {said[-2000:].decode(errors='replace')}")
    return bytes(said)
