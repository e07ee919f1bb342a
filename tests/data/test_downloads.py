import hashlib
import http.server
import io
import socket
import tarfile
import threading
import zipfile
from pathlib import Path

import pytest

from minidl import data
from minidl.data import catalog, downloads
from minidl.data.catalog import Part

FILES = {"top/a/1.png": b"one", "top/b/2.png": b"two", "top/LICENSE.txt": b"credit"}


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def packed(suffix, files):
    buffer = io.BytesIO()
    if suffix == "zip":
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
            for name, content in files.items():
                item = tarfile.TarInfo(name)
                if content is None:
                    item.type, item.linkname = tarfile.SYMTYPE, ".."
                item.size = len(content or b"")
                archive.addfile(item, io.BytesIO(content or b""))
    return buffer.getvalue()


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """serve(name, content) is a URL on loopback that works once."""
    monkeypatch.setenv("MINIDL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("MINIDL_DATA", raising=False)
    monkeypatch.setattr(catalog, "CATALOG", {})
    files = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            content = files.pop(self.path[1:], None)
            self.send_response(404 if content is None else 200)
            self.end_headers()
            self.wfile.write(content or b"")

    def serve(name, content):
        files[name] = content
        return f"http://127.0.0.1:{server.server_port}/{name}"

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield serve
        server.shutdown()


def offer(serve, suffix, files):
    content = packed(suffix, files)
    url = serve(f"toy.{suffix}", content)
    catalog.CATALOG["toy"] = [Part("toy/photos", url, sha256(content), ("a", "b"))]


def test_a_file_is_fetched_once(serve):
    url = serve("w", b"weights")
    for _ in range(2):
        assert data.download(url, sha256(b"weights"), "m/w").read_bytes() == b"weights"


def test_a_wrong_or_absent_file_leaves_nothing(serve, tmp_path):
    url = serve("w", b"other")
    for message in "checksum", "HTTP 404":
        with pytest.raises(OSError, match=message):
            data.download(url, sha256(b"weights"), "w")
    assert not list((tmp_path / "cache").iterdir())


def test_offline_the_error_says_what_to_get_and_where_to_put_it(serve):
    with socket.socket() as silent:  # ours, and not listening
        silent.bind(("127.0.0.1", 0))
        url, content = f"http://127.0.0.1:{silent.getsockname()[1]}/toy.zip", packed("zip", FILES)
        catalog.CATALOG["toy"] = [Part("toy", url, sha256(content), ("a", "b"))]
        with pytest.raises(OSError, match=f"cannot download {url}") as caught:
            data.fetch("toy")
        Path(str(caught.value).partition("save it as ")[2]).write_bytes(content)
        assert (data.fetch("toy") / "a/1.png").read_bytes() == b"one"


@pytest.mark.parametrize("suffix", ["zip", "tgz"])
def test_an_archive_is_unpacked_once(serve, suffix):
    offer(serve, suffix, FILES)
    for _ in range(2):
        folder = data.fetch("toy")
        found = {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*.*")}
        assert found == {name.replace("top", "photos"): value for name, value in FILES.items()}


@pytest.mark.parametrize(
    ("suffix", "name", "content"),
    [(s, name, b"x") for s in ("zip", "tgz") for name in ("../evil", "top/../../evil", "..\\evil")]
    + [("zip", "{}/evil", b"x"), ("tgz", "{}/evil", b"x"), ("tgz", "evil", None)],
)
def test_unsafe_archives_are_refused(serve, tmp_path, suffix, name, content):
    offer(serve, suffix, FILES | {name.format(tmp_path): content})
    with pytest.raises(ValueError, match="unsafe"):
        data.fetch("toy")
    assert not list(tmp_path.rglob("*evil")) and not list((tmp_path / "cache/toy").iterdir())


def test_an_archive_that_unpacks_too_large_is_refused(serve, monkeypatch):
    monkeypatch.setattr(downloads, "MAX_UNPACKED", 5)
    offer(serve, "zip", FILES)
    with pytest.raises(ValueError, match="over 5 bytes"):
        data.fetch("toy")


def test_without_a_checksum_the_pictures_are_checked(serve):
    contents = sha256(f"a {sha256(b'one')}\nb {sha256(b'two')}\n".encode())

    def fetch(name, files):
        url = serve(name, packed("zip", files))
        catalog.CATALOG["toy"] = [Part("toy", url, None, ("a", "b"), contents)]
        return data.fetch("toy")

    with pytest.raises(OSError, match="expected pictures"):
        fetch("changed.zip", FILES | {"top/a/1.png": b"uno"})
    assert (fetch("right.zip", FILES) / "b/2.png").exists()


def test_local_copies_are_used_as_they_are(serve, tmp_path, monkeypatch):
    offer(serve, "zip", FILES)
    mine = tmp_path / "mine"
    (mine / "toy/photos").mkdir(parents=True)
    (mine / "w").write_bytes(b"my own")
    assert data.fetch("toy", mine) == data.fetch("toy", mine / "toy") == mine / "toy"
    monkeypatch.setenv("MINIDL_DATA", str(mine))
    assert data.fetch("toy") == mine / "toy"
    assert data.download(serve("w", b"theirs"), sha256(b"theirs"), "w") == mine / "w"
    with pytest.raises(FileNotFoundError, match="typo"):
        data.fetch("toy", mine / "typo")


def test_the_cards_match_their_fingerprint(data_dir):
    folder = data_dir / "playing-cards"
    assert catalog.fingerprint(folder) == catalog.CATALOG["cards"][0].contents
