"""The code interpreter. It runs in the guest, on the template's Python; the host only copies it in.

The server (`api`, `contexts`, `process`, `languages`) needs only the standard library. The user's Python runs in
kernels (`kernel`, `shell`, `results`, `charts`), each a fork of one process that has done the slow imports (`zygote`).
"""

PORT = 49999
WORKDIR = "/home/user"  # Where uploads and commands go by default.
