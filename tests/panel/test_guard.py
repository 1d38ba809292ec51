import socket
import sys

import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from redkiln.panel.guard import Guard


def client(password="", names=()):
    return TestClient(Guard(PlainTextResponse("reached"), names, password), "http://127.0.0.1:7870")


@pytest.mark.parametrize(
    "headers, status",
    [
        ({}, 200),
        ({"host": "localhost:9000", "origin": "http://localhost:9000", "sec-fetch-site": "same-origin"}, 200),
        ({"host": "[::1]:7870"}, 200),
        ({"host": "other.test:7870", "origin": "http://other.test:7870"}, 403),
        ({"host": "localhost.other.test"}, 403),
        ({"host": "192.0.2.1:7870"}, 403),
        ({"host": "["}, 403),
        ({"origin": "http://other.test"}, 403),
        ({"origin": "http://127.0.0.1:7871"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"}, 403),
    ],
)
def test_only_the_pages_own_requests_pass(headers, status):
    assert client().post("/", headers=headers).status_code == status


def test_a_link_from_elsewhere_opens_the_page_but_no_frame_may():
    response = client().get("/", headers={"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"})
    assert response.text == "reached"
    assert "frame-ancestors 'none'" in response.headers["content-security-policy"]


def test_a_password_guards_every_path_and_admits_the_listed_names():
    guarded, right = client("s\u00e9:same", ["Box"]), ("anyone", "s\u00e9:same")
    assert guarded.get("/config").status_code == 401
    assert guarded.get("/", auth=("anyone", "wrong")).status_code == 401
    assert guarded.get("/", headers={"authorization": "Basic !a"}).status_code == 401
    statuses = [
        guarded.get("/", auth=right, headers={"host": host}).status_code for host in ("box", "192.0.2.1", "x")
    ]
    assert statuses == [200, 200, 403]


@pytest.mark.parametrize("option", ["--host=0.0.0.0", "--host=", "--allow-host=box"])
def test_another_address_needs_a_password(command, option):
    assert "Set REDKILN_PANEL_PASSWORD" in command("panel", option).err


def test_a_busy_port_is_named(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --port" in command("panel", "--port", taken.getsockname()[1]).err


def test_a_missing_extra_names_its_pip_install(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "gradio", None)
    assert "pip install 'redkiln[panel]'" in command("panel").err
