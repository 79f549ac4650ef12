"""What passes between the lab and the outside: JSON lines on serial ports, one command at a time on each."""

from pathlib import Path

PORTS = 4  # Commands that may run at once.
CHECKOUT_TAG, SYSTEM_TAG = "checkout", "system"
OUTSIDE = Path("/outside")  # Where the lab sees the outside's read-only share.

# The lab says {"ready": true} when a port is opened. It is then sent {"command", "env", "links", "linger_secs"}, and
# answers with any number of {"stream": 1 or 2, "data": Latin-1 text} and one {"status"}. Hanging up ends the command.
