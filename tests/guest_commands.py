"""Running a command in a sandbox for its output."""


def run(sandbox, command, **options):
    return sandbox.commands.run(command, timeout=240, **options).stdout.strip()
