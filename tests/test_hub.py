"""A failed download names its cause. The hub's real client talks to a server of this test's own."""

import errno
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

from data import InputError
from support.backbones.hub import download


class Refusing(BaseHTTPRequestHandler):
    def do_HEAD(self):
        if self.server.status:  # otherwise it hangs up
            self.send_error(self.server.status)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Refusing) as own:
        threading.Thread(target=own.serve_forever, args=[0.01], daemon=True).start()
        ours = {"endpoint": f"http://127.0.0.1:{own.server_port}", "cache_dir": tmp_path}
        client = partial(huggingface_hub.hf_hub_download, token=False, **ours)
        monkeypatch.setattr("huggingface_hub.hf_hub_download", client)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
        yield own
        own.shutdown()


@pytest.mark.parametrize(
    ("status", "cause"),
    [(403, "HTTP 403, so check any proxy"), (503, "HTTP 503, so try again"), (0, "the network")],
)
def test_a_refusal_is_told_from_a_lost_connection(server, status, cause):
    server.status = status
    with pytest.raises(InputError, match=rf"\Acannot download google/owlvit.*{cause}.*tiny\Z"):
        download("detection")


def test_offline_mode_is_named(server, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        download("detection")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "No space left on device.*HF_HOME"),
        (RuntimeError("something\nelse"), "RuntimeError: something else"),
    ],
)
def test_other_failures_do_not_blame_the_network(error, cause, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    with pytest.raises(InputError, match=cause) as raised:
        download("classification")
    assert "network" not in str(raised.value)
