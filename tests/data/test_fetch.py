import dataclasses
import functools
import hashlib
import http.server
import json
import threading

import pytest

from mpibench.cli import main
from mpibench.data.catalogue import SOURCES, open_dataset
from mpibench.workload import Classification
from tests.data.writers import noise, write_mnist

LOOPBACK = {"no_proxy": "127.0.0.1"}


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.fixture
def mirror(tmp_path):
    """A web server on loopback, the folder that it serves, and what it was asked for."""
    folder, asked = tmp_path / "served", []
    folder.mkdir()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", folder, asked
        server.shutdown()


def test_fetch_resumes_and_leaves_the_data_where_training_looks(shell, mirror, monkeypatch, capsys):
    url, served, asked = mirror
    files = {
        path.name: md5(path) for path in write_mnist(served, noise(300), noise(9), packed=True).iterdir()
    }
    monkeypatch.setitem(SOURCES, "mnist", dataclasses.replace(SOURCES["mnist"], files=files))
    for name, value in (LOOPBACK | {"MPIBENCH_DATA": str(shell.folder / "data")}).items():
        monkeypatch.setenv(name, value)

    assert main(["data", "fetch", "mnist", "--mirror", url]) == 0
    assert "MB" in capsys.readouterr().out
    (shell.folder / "data/mnist/t10k-labels-idx1-ubyte.gz").write_text("damaged")
    assert main(["data", "fetch", "mnist", "--mirror", url]) == 0
    assert asked[4:] == ["/t10k-labels-idx1-ubyte.gz"]
    assert len(open_dataset("mnist", None, Classification((28, 28, 1), 10), 0).train) == 300


@pytest.mark.parametrize("name", ["mnist", "ptb"])
def test_the_checksums_are_those_of_the_original_files(corpus, name):
    originals = {path.name: md5(path) for path in (corpus / "data" / name).iterdir()}
    assert len(originals) == 2
    assert originals.items() <= SOURCES[name].files.items()


def test_a_missing_or_wrong_download_leaves_no_file(shell, mirror):
    url, served, _ = mirror
    assert "could not download" in shell.mpibench("data fetch ptb --mirror", url, env=LOOPBACK).refusal(1)
    (served / "ptb.train.txt").write_text("a captive portal's page")
    assert "does not have the MD5" in shell.mpibench("data fetch ptb --mirror", url, env=LOOPBACK).refusal(1)
    assert not list((shell.folder / "cache/data/ptb").iterdir())


def test_data_sets_are_listed_and_a_wrong_name_gets_the_nearest(shell):
    rows = json.loads(shell.mpibench("data list --json").ok().out)["datasets"]
    assert [row["dataset"] for row in rows if row["fetchable"]] == [
        "mnist",
        "fashion-mnist",
        "cifar10",
        "ptb",
    ]
    assert "Did you mean 'cifar10'?" in shell.mpibench("data fetch cifar-10").refusal()
