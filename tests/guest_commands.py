"""Running a command in a sandbox for its output."""

DROP_CACHES = "sync; echo 3 | sudo tee /proc/sys/vm/drop_caches >/dev/null"


def run(sandbox, command, **options):
    return sandbox.commands.run(command, timeout=240, **options).stdout.strip()
