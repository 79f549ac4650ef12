"""Runs inside a sandbox, on its loopback only, as the far end of the proxy's tests. TLS is on the second port."""

import base64
import hashlib
import json
import ssl
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PORT, TLS_PORT = 8080, 8443
TEXT, CLOSE, PING, PONG = 1, 8, 9, 10


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.path == "/socket":
            self.echo_messages()
        elif self.path.startswith("/hold/"):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\n")
            self.rfile.read()
            Path(f"/tmp/closed-{self.path.removeprefix('/hold/')}").touch()
        else:
            self.reply(json.dumps({"path": self.path, "headers": {k.lower(): v for k, v in self.headers.items()}}))

    def do_POST(self):
        if self.path == "/refuse":
            self.reply("no", 413)
        elif self.path == "/raw":  # The body is the whole response.
            self.wfile.write(self.body())
            self.close_connection = True
        else:
            self.reply(self.body().decode("latin-1"))

    def body(self):
        if "Content-Length" in self.headers:
            return self.rfile.read(int(self.headers["Content-Length"]))
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(pieces)

    def reply(self, text, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode("latin-1"))

    def echo_messages(self):
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(hashlib.sha1(key.encode()).digest()).decode())
        self.send_header("Sec-WebSocket-Protocol", "echo")
        self.end_headers()
        self.close_connection = True
        while True:
            kind, data = self.read_frame()
            if kind == CLOSE:
                Path("/tmp/closed-socket").touch()
                return
            replies = {b"bye": (CLOSE, struct.pack(">H", 4001) + b"asked"), b"ping": (PING, b"ponged")}
            self.write_frame(*replies.get(data, (TEXT if kind == PONG else kind, data)))

    def read_frame(self):
        kind, size = self.rfile.read(2)
        size &= 127
        if size >= 126:
            size = int.from_bytes(self.rfile.read(2 if size == 126 else 8), "big")
        mask = (self.rfile.read(4) * (size // 4 + 1))[:size]
        return kind & 15, (int.from_bytes(self.rfile.read(size)) ^ int.from_bytes(mask)).to_bytes(size)

    def write_frame(self, kind, data):
        size = bytes([len(data)]) if len(data) < 126 else struct.pack(">BQ", 127, len(data))
        self.wfile.write(bytes([128 | kind]) + size + data)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    plain, secure = (ThreadingHTTPServer(("127.0.0.1", port), Handler) for port in (PORT, TLS_PORT))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("/tmp/tls.pem")
    secure.socket = context.wrap_socket(secure.socket, server_side=True)
    threading.Thread(target=secure.serve_forever).start()
    print("ready", flush=True)
    plain.serve_forever()
