import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from stepwell.configs.env import EnvConfig
from stepwell.environments.reward_arguments import Completion
from stepwell.environments.rows import Row
from stepwell.errors import RewardRaised
from tests.rewards import Rewards


class Echo(BaseHTTPRequestHandler):
    """Its verdict is the question, once the server's `failures` are used up."""

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append((time.monotonic(), self.path, self.headers["Authorization"], body["model"]))
        server.busy.append(self)
        server.most_busy = max(server.most_busy, len(server.busy))
        time.sleep(server.delay_s)
        server.busy.remove(self)
        self.send_response(server.failures.pop(0) if server.failures else 200)
        self.send_header("Retry-After", "0.2")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": body["messages"][0]}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        vars(server).update(requests=[], failures=[], busy=[], most_busy=0, delay_s=0)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def judge(port, replies, timeout_s=60, **args):
    args = {
        "url": f"http://127.0.0.1:{port}/v1",
        "model": "m",
        "prompt_template": "{completion}",
        "backoff_s": 0,
    } | args
    rewards = Rewards(EnvConfig(rewards=[{"function": "judge", "args": args}], timeout_s=timeout_s), {})
    return rewards.score([Completion(Row(1, "Q", "4", {}), "rows", reply) for reply in replies])["reward"]


def test_the_last_verdict_counts_and_one_that_can_t_be_read_is_none(server, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "key")
    verdicts = {"Score: 2, no. **Score:** 5": 0.5, "[[10]]": 1, '{"score": 1}': 0.1, "No.": 0, "0": 0}
    verdicts |= {"Score: 11": None, "There are 3 steps": None, "": None}
    assert judge(server.server_port, verdicts, max_score=10) == list(verdicts.values())
    assert {request[1:] for request in server.requests} == {("/v1/chat/completions", "Bearer key", "m")}


def test_retries_wait_as_long_as_the_server_asks(server):
    server.failures = [429, 503]
    assert judge(server.server_port, ["yes"]) == [1]
    assert server.requests[2][0] - server.requests[0][0] >= 0.4


def test_concurrency_is_bounded_and_the_queue_does_not_count_against_the_time_limit(server):
    server.delay_s = 0.1
    assert judge(server.server_port, ["1"] * 34, timeout_s=1.5, max_concurrency=2) == [1] * 34
    assert server.most_busy <= 2


def test_requests_keep_to_the_rate(server):
    began = time.monotonic()
    judge(server.server_port, ["1"] * 4, requests_per_minute=600)
    assert server.requests[-1][0] - began >= 0.3


def test_a_refusal_or_a_dead_endpoint_raises(server):
    server.failures = [401]
    with pytest.raises(RewardRaised, match=r"attempt 1: HTTP 401.*JUDGE_API_KEY"):
        judge(server.server_port, ["1"])
    with socket.socket() as deaf, pytest.raises(RewardRaised, match="attempt 5: ConnectError"):
        deaf.bind(("127.0.0.1", 0))
        judge(deaf.getsockname()[1], ["1", "1"])
