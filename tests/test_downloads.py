"""Downloads from a server of the test's own: they resume, and appear verified or not at all."""

import hashlib
import http.server
import io
import tarfile
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, file_download

import data
import eval_cifar
from ctta_eval import files
from tests.conftest import SOURCE, failure, results, tiny_state
from tests.test_benchmarks import write_cifar_c

CONTENT = bytes(range(256)) * 40


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves the folder `served`, but nothing of a file beyond `server.reach` bytes."""

    def do_GET(self):
        if not (path := Path(f"served{self.path}")).exists():
            return self.send_error(404)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.starts.append(start)
        if start >= len(whole := path.read_bytes()):
            return self.send_error(416)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(whole) - start))
        self.send_header("Content-Range", f"bytes {start}-{len(whole) - 1}/{len(whole)}")
        self.end_headers()
        self.wfile.write(whole[start : self.server.reach])
        if self.server.reach:
            self.rfile.read()  # stall until the client gives up

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    Path("served").mkdir()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.url, httpd.reach, httpd.starts = f"http://127.0.0.1:{httpd.server_port}", None, []
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()


def test_a_stalled_download_times_out_and_the_next_continues_it(server, monkeypatch):
    Path("served/big").write_bytes(CONTENT)
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1000)
    monkeypatch.setattr(file_download.time, "sleep", lambda seconds: None)
    arguments, server.reach = (
        (f"{server.url}/big", Path("big"), hashlib.md5(CONTENT).hexdigest()),
        6000,
    )
    with monkeypatch.context() as patch, pytest.raises(OSError, match="timed out.*rerun continues"):
        patch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.2)
        files.download(*arguments)
    assert not Path("big").exists()
    server.reach = None
    assert files.download(*arguments).read_bytes() == CONTENT and server.starts[-1] == 5999
    Path("big").rename("big.part")  # as if stopped while its checksum was being read
    assert files.download(*arguments).read_bytes() == CONTENT


def test_failed_downloads_leave_nothing(server):
    with tarfile.open("served/outside.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("../../../escaped"), io.BytesIO())
    for name, md5, cause in (
        ("outside.tar", "0" * 32, "checksum"),
        ("outside.tar", "", "cannot unpack"),
        ("gone.tar", "", "404"),
    ):
        with pytest.raises((ValueError, OSError), match=f"{name}.*{cause}|{cause}.*{name}"):
            files.download_archive(f"{server.url}/{name}", Path("into/set"), md5)
        assert not any(path.stat().st_size for path in Path("into").glob("[!.]*"))
        assert not Path("into/set").exists() and not Path("escaped").exists()


def test_only_the_papers_own_protocol_and_weights_get_quoted_rows(server, monkeypatch, capsys):
    write_cifar_c("source/CIFAR-10-C")
    with tarfile.open("served/c.tar", "w") as tar:
        tar.add("source/CIFAR-10-C", "CIFAR-10-C")
    md5 = hashlib.md5(Path("served/c.tar").read_bytes()).hexdigest()
    monkeypatch.setitem(data.CIFAR_C, "cifar10", ("CIFAR-10-C", f"{server.url}/c.tar", md5))
    monkeypatch.setattr(data, "DRIVE", f"{server.url}/")
    monkeypatch.setattr(eval_cifar, "PAPER", replace(eval_cifar.PAPER, model="test_vit", images=4))
    monkeypatch.setattr(eval_cifar, "SIDE", 32)
    command, weights = (
        ["--preset", "paper", *SOURCE, "--download"],
        Path("served", data.VIDA["cifar10"]),
    )
    weights.write_text("<html>Virus scan warning")
    assert "a web page" in failure(eval_cifar.main, *command)
    assert not list(Path("cache/models").glob("[!.]*"))
    torch.save({"model": tiny_state()}, weights), torch.save(tiny_state(), "same.pt")
    torch.save(tiny_state() | {"head.bias": torch.ones(10)}, "other.pt")

    def quoted(*more):
        eval_cifar.main([*command, *more])
        return "MoASE++, MoASE++ Table II (quoted)" in capsys.readouterr().out

    assert quoted() and quoted("--checkpoint", "same.pt")
    assert quoted("--severity", "5", "--images", "4", "--normalize", "none", "--size", "32")
    (result,) = results()
    assert result["protocol"]["model"]["mean"] == [0, 0, 0]
    assert result["config"]["precision"] == "fp32"
    for more in (
        "--checkpoint other.pt", "--severity 3", "--images 3", "--normalize half", "--size 48",
        "--only fog", "--order 1", "--rounds 2", "--stream reset", "--label-shift dirichlet",
    ):  # fmt: skip
        assert not quoted(*more.split()), more
