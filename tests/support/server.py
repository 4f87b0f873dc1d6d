"""A scripted model server on loopback that refuses what providers refuse."""

import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support import apis, sdk_types


@dataclass
class Raw:
    """A response to send as it is, in these pieces."""

    pieces: list
    status: int = 200
    content_type: str = "text/event-stream"
    headers: dict = field(default_factory=dict)
    broken: bool = False
    stall: float = 0
    gap: float = 0
    """Seconds before the headers, and before each piece."""


class Server(ThreadingHTTPServer):
    """`scripts` maps a word of the system prompt to steps, as for `ScriptedModel`."""

    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.scripts = {}
        self.queue = []
        """Raw responses that go out ahead of any script."""
        self.requests = []
        self.violations = []
        self.strict = self.typed = True
        self.pages = {}
        """JSON for GET requests, by path."""
        self.fault = lambda seen, pieces: None
        self.environment = apis.environment(self.url)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients are killed on purpose."""

    def seen_by(self, word):
        return [seen for seen in self.requests if word in seen.system]

    def respond(self, path, headers, body):
        api = apis.for_path(path)
        try:
            if self.typed:
                sdk_types.check(api, body)
            seen = api.read(body) if self.strict else apis.Seen(body, "", "", [])
            seen.path, seen.headers, seen.api = path, headers, api
            self.requests.append(seen)
            if self.queue:
                return self.queue.pop(0)
            steps = next(steps for word, steps in self.scripts.items() if word in seen.system)
            step = steps if callable(steps) else steps[seen.replies]
            move = step(seen) if callable(step) else step
            if isinstance(move, Raw):
                return move
            pieces = api.write(move if isinstance(move, list) else [move], seen)
            return self.fault(seen, pieces) or Raw(pieces)
        except Exception as error:
            self.violations.append(repr(error))
            message = json.dumps({"error": {"message": repr(error)}})
            return Raw([message], 400, "application/json")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send(self.server.respond(self.path, self.headers, body))

    def do_GET(self):
        page = self.server.pages.get(self.path)
        self.send(Raw([json.dumps(page)], 200 if page else 404, "application/json"))

    def send(self, raw):
        time.sleep(raw.gap)
        self.send_response(raw.status)
        headers = {"Content-Type": raw.content_type, "Transfer-Encoding": "chunked"}
        for name, value in (headers | raw.headers).items():
            self.send_header(name, value)
        self.end_headers()
        for piece in raw.pieces:
            time.sleep(raw.gap)
            if data := piece if isinstance(piece, bytes) else piece.encode():
                self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        time.sleep(raw.stall)
        if raw.broken:
            self.close_connection = True
        else:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
