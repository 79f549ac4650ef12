"""What every system is asked to do."""

COMMAND, RESULT = "echo hi", "hi\n"  # In a login shell.
FORKS = 16
HELD_MIB = 256

# It leaves a process behind that holds the memory. Writing to /tmp/touch makes that read every page, and answer.
HOLD_MEMORY = f"""
mkfifo /tmp/touch /tmp/touched
python3 -c '
import os
data = os.urandom(1 << 20) * {HELD_MIB}
while True:
    open("/tmp/touch").read()
    open("/tmp/touched", "w").write(str(sum(data[::4096])))
' >/dev/null 2>&1 &
"""
TOUCH_MEMORY = "echo > /tmp/touch; cat /tmp/touched"
