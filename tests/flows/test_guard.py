import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route, WebSocketRoute
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from stepwell.flows.services.guard import Guard

HERE = "http://127.0.0.1:4200"


async def greet(socket):
    await socket.accept()
    await socket.send_text("hello")


def client(loopback_only=True, auth=None):
    routes = [
        Route("/", lambda request: PlainTextResponse("ok"), methods=["GET", "POST"]),
        WebSocketRoute("/ws", greet),
    ]
    return TestClient(Guard(Starlette(routes=routes), loopback_only, auth), base_url=HERE)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"origin": HERE, "sec-fetch-site": "same-origin"}, 200),
        ({"host": "localhost:9999", "origin": "http://localhost:9999"}, 200),
        ({"sec-fetch-site": "same-site", "sec-fetch-dest": "document"}, 200),
        ({"origin": "http://example.test"}, 403),
        ({"origin": "http://127.0.0.1:8000"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "iframe"}, 403),
        ({"host": "rebound.test:4200", "origin": "http://rebound.test:4200"}, 403),
    ],
)
def test_only_the_server_s_own_pages_and_plain_clients_get_through(headers, status):
    assert client().post("/", headers=headers).status_code == status


def test_another_page_can_t_open_a_websocket():
    with client().websocket_connect("ws://127.0.0.1:4200/ws") as socket:
        assert socket.receive_text() == "hello"
    foreign = {"origin": "http://example.test"}
    with pytest.raises(WebSocketDisconnect), client().websocket_connect("ws://127.0.0.1:4200/ws", headers=foreign):
        pass


def test_a_password_is_asked_for():
    guarded = client(loopback_only=False, auth="me:secret")
    assert [guarded.get("/", auth=auth).status_code for auth in (None, ("me", "no"), ("me", "secret"))] == [
        401,
        401,
        200,
    ]
