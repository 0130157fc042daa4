import json
import os
import pty
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from openai.types.chat import ChatCompletion

from ggufleet import Client, GgufleetError
from ggufleet_cli.batch import sending
from ggufleet_cli.batch.files import read_requests
from tests.cli.command import COMMAND, environment, ggufleet, gone, running
from tests.coordinator.processes import eventually


def line(id, text="Hi", url="/v1/chat/completions", **body):
    body = {"messages": [{"role": "user", "content": text}], "seed": 1, "max_tokens": 6} | body
    return json.dumps({"custom_id": id, "method": "POST", "url": url, "body": body}).encode()


def results(path):
    return [json.loads(each) for each in path.read_bytes().splitlines()]


@pytest.fixture
def batch(served, tmp_path):
    def run(*lines, status=0):
        (tmp_path / "in").write_bytes(b"\r\n".join(lines))
        flags = "--url", f"{served.url}/v1", "-i", tmp_path / "in", "-o", tmp_path / "out"
        return ggufleet("batch", *flags, status=status)[1]

    return run


def test_each_bad_line_fails_alone_with_its_number(batch, served, tmp_path):
    bad = {
        b'{"custom_id": "cut': "not valid JSON at column 15",
        b'{"custom_id": "\xff"}': "not JSON in UTF-8",
        b"[" * 100_000: "not JSON in UTF-8",
        b"[]": "not an object",
        line(7): "custom_id must be a string",
        line("first"): "custom_id is that of line 1",
        line("a", url="http://elsewhere.example/v1/x"): "url must be a route",
        line("b", stream=True): "body.stream must be false",
        line("c", temperature=-1): "temperature is -1",
        line("d", model="gpt-4o"): "the fleet serves tiny",
    }
    err = batch(b"\xef\xbb\xbf" + line("first", "Zoë"), b"", *bad, line("last"), status=1)
    assert err.splitlines()[-1].startswith("ggufleet: 10 of 12 lines failed")

    found = results(tmp_path / "out")
    errors = {each["error"]["line"]: each["error"]["message"] for each in found if each["error"]}
    for number, words in enumerate(bad.values(), 3):
        assert errors[number].startswith(f"line {number}: ")
        assert words in errors[number]
        assert errors[number] in err
    answers = {each["custom_id"]: each["response"] for each in found if not each["error"]}
    assert (len(found), answers.keys()) == (12, {"first", "last"})
    [choice] = ChatCompletion.model_validate(answers["first"]["body"]).choices
    with Client(served.grpc) as client:
        assert choice.message.content == client.chat("Zoë", seed=1, max_tokens=6).text


def test_a_second_run_keeps_answers_and_redoes_failed_and_torn_lines(batch, tmp_path):
    output = tmp_path / "out"
    batch(line("kept"), line("mended", top_p=9), status=1)
    [kept] = [each for each in results(output) if not each["error"]]
    output.write_bytes(output.read_bytes() + b'{"id": "batch_req_12", "custom_id": "to')
    assert "3 lines, 1 of them by an earlier run" in batch(
        line("torn"), line("kept"), line("mended")
    )
    first, *others = results(output)
    assert first == kept
    assert sorted((r["custom_id"], r["error"]) for r in others) == [
        ("mended", None),
        ("torn", None),
    ]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]

    for contents, words in {
        output.read_bytes(): "answers another request with the custom_id 'kept'",
        b"my notes": "is not a batch's result",
    }.items():
        output.write_bytes(contents)
        assert words in batch(line("kept", "Changed"), status=1)
        assert output.read_bytes() == contents


def test_an_answer_whose_newline_an_editor_took_is_kept(batch, tmp_path):
    output = tmp_path / "out"
    batch(line("first"))
    whole = output.read_bytes()
    output.write_bytes(whole.rstrip())
    batch(line("second"))
    assert output.read_bytes().startswith(whole)
    assert [each["custom_id"] for each in results(output)] == ["first", "second"]


def test_a_line_that_is_too_large_fails_alone(batch, tmp_path):
    assert "1 of 2 lines failed" in batch(line("huge", "x" * 2**25), line("small"), status=1)
    statuses = {r["custom_id"]: r["response"]["status_code"] for r in results(tmp_path / "out")}
    assert statuses == {"huge": 413, "small": 200}


def test_a_terminal_shows_progress(served, tmp_path):
    screen, terminal = pty.openpty()
    command = COMMAND, "batch", "--url", served.url, "-i", "-", "-o", tmp_path / "out"
    subprocess.run(command, input=line("a"), stderr=terminal, env=environment(), check=True)
    assert b"| 1/1 [" in os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)


def test_the_grpc_port_is_told_from_the_http_port(served):
    [request] = read_requests([line("a")])
    with pytest.raises(GgufleetError, match="does not speak HTTP"):
        sending.Endpoint(f"http://{served.grpc}").answer(request)


def test_a_model_of_its_own_goes_on_after_an_interruption(endless_model, tmp_path):
    output = tmp_path / "out"
    (tmp_path / "in").write_bytes(b"\n".join([line("0"), line("1", max_tokens=30_000), line("2")]))
    arguments = "batch", endless_model, "-i", tmp_path / "in", "-o", output
    with running(*arguments, "--concurrency", 1) as first:
        eventually(lambda: output.exists() and output.stat().st_size, 60)
        children = first.children()
        assert "another batch is writing" in ggufleet(*arguments, status=1)[1]
        first.process.terminate()
        assert first.process.wait(20) == 130  # The usual grace period is longer.
        assert gone(children)
    [earlier] = results(output)
    (tmp_path / "in").write_bytes(b"\n".join(map(line, "012")))
    ggufleet(*arguments)
    assert results(output)[0] == earlier
    assert sorted(each["custom_id"] for each in results(output)) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("statuses", "outcome"),
    [
        ([429] * 9 + [503, 200], 200),
        ([502], 502),
        ([401], "refuses the key"),
        ([503] * 3, "the same command goes on from line 1"),
    ],
)
def test_a_fleets_own_trouble_fails_no_line(statuses, outcome, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(statuses.pop(0))
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(b"{}")

    monkeypatch.setattr(sending, "_RETRY_SECONDS", (0, 0))
    [request] = read_requests([line("a")])
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = sending.Endpoint(f"http://127.0.0.1:{server.server_port}")
        if isinstance(outcome, str):
            with pytest.raises(GgufleetError, match=outcome):
                endpoint.answer(request)
        else:
            result = endpoint.answer(request)
            assert (result.response["status_code"], bool(result.message)) == (
                outcome,
                outcome != 200,
            )
        server.shutdown()
    assert statuses == []
