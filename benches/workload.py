"""What every system is asked to do."""

COMMAND, RESULT = "echo hi", "hi\n"  # In a login shell.
THINKING_SECONDS = 1
FORKS = 16
HELD_MIB = 256
CLI_LIST_MS_MAX = 150

# It leaves a process behind that holds the memory. TOUCH_MEMORY makes that read every page.
HOLD_MEMORY = f"""
mkfifo /dev/shm/touch /dev/shm/touched
python3 -c '
import os
data = os.urandom(1 << 20) * {HELD_MIB}
while True:
    open("/dev/shm/touch").read()
    open("/dev/shm/touched", "w").write(str(sum(data[::4096])))
' >/dev/null 2>&1 &
"""
TOUCH_MEMORY = "echo > /dev/shm/touch; cat /dev/shm/touched"
