"""CIFAR-FS downloads itself, here from a server on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import data_forms as forms
import pytest
from data_forms import cache  # noqa: F401

from mate_plugin.reference.data import DataError, download, load_split
from mate_plugin.reference.data.cache import cache_folder


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(self.server.body)))
        self.end_headers()
        self.wfile.write(self.server.body[: self.server.cut_at])

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, tmp_path_factory, monkeypatch):
    body = forms.pack(forms.write_cifar_100(tmp_path_factory.mktemp("served"))).read_bytes()
    with HTTPServer(("127.0.0.1", 0), Handler) as served:
        vars(served).update(body=body, status=200, cut_at=None, requests=0)
        monkeypatch.setattr(download, "CIFAR_100_URL", f"http://127.0.0.1:{served.server_port}/c")
        monkeypatch.setattr(download, "CIFAR_100_MD5", hashlib.md5(body).hexdigest())
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=served.serve_forever, args=(0.01,)).start()
        yield served
        served.shutdown()


def test_it_is_fetched_once_and_quietly(server, capsys):
    forms.assert_loads_cifar_fs(None)
    forms.assert_loads_cifar_fs("cifar-fs")
    assert server.requests == 1
    assert capsys.readouterr() == ("", "")


def test_a_terminal_shows_progress(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    load_split(None, "val")
    assert "Downloading CIFAR-100: 100%" in capsys.readouterr().err


def test_a_local_folder_of_that_name_comes_first(server, tmp_path):
    forms.write_split_folders(tmp_path / "cifar-fs")
    forms.assert_loads("cifar-fs")
    assert server.requests == 0


def test_a_damaged_copy_is_replaced():
    (cache_folder() / "cifar-100-python.tar.gz").write_text("<html>")
    forms.assert_loads_cifar_fs(None)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"body": b"<html>"}, "its md5 is"),
        ({"cut_at": 5000}, "its md5 is"),
        ({"status": 404, "body": b""}, "404"),
    ],
)
def test_a_failed_download_leaves_nothing(server, fault, message):
    vars(server).update(fault)
    with pytest.raises(DataError, match=f"{message}.*fetch the file yourself"):
        load_split(None, "train")
    assert list(cache_folder().iterdir()) == []
