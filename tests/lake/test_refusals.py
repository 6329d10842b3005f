"""What a bucket answers never reaches a message, since it can quote the request's session token."""

import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from lake.errors import summarize
from lake.store import Store

TOKEN = "dummy-session-token"
ANSWERS = {
    "s3": '<?xml version="1.0"?>\n<Error><Code>ExpiredToken</Code><Token-0>{}</Token-0></Error>',
    "namespaced": '<Error xmlns="urn:s3"><Code>ExpiredToken</Code><Token-0>{}</Token-0></Error>',
    "proxy": "<!DOCTYPE html><html><body>Refused: x-amz-security-token: {}</body></html>",
}


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = self.server.answer.format(self.headers["x-amz-security-token"]).encode()
        self.send_response(400)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_PUT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(params=ANSWERS)
def answer(request):
    return ANSWERS[request.param]


@pytest.fixture
def store(answer):
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.answer = answer
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        keys = {"access_key_id": "testing", "secret_access_key": "testing", "session_token": TOKEN}
        yield Store.at("s3://bucket/market", keys | {"endpoint_url": f"http://127.0.0.1:{server.server_port}"})
        server.shutdown()


def test_a_refused_request_gives_only_its_status_and_code(store, answer):
    for request in store.folders, lambda: list(store.files()), lambda: store.read("a"), lambda: store.write("a", b"1"):
        with pytest.raises(OSError, match="400 Bad Request") as caught:
            request()
        assert TOKEN not in "".join(traceback.format_exception(caught.value))
        assert ("ExpiredToken" in str(caught.value)) == ("<Code>" in answer)


def test_another_clients_error_is_summarized_without_the_answer(answer):
    summary = summarize(OSError(f"400 Bad Request: {answer.format(TOKEN)}"))
    assert summary == "400 Bad Request:" + " ExpiredToken" * ("<Code>" in answer)


def test_a_comparison_is_not_taken_for_markup():
    assert summarize(TypeError("'<' not supported for <class 'int'>")) == "'<' not supported for <class 'int'>"
