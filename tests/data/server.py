"""An HTTP file server on loopback, and helpers that redirect the package's downloads to it."""

import hashlib
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from kf_keras.data.catalog import IMAGE_SETS
from kf_keras.data.downloads import Download


class FileRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path[1:]
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.supports_ranges else 0
        server.requested_names.append(name)
        if server.error_statuses or name not in server.files:
            return self.send_error(server.error_statuses.pop() if server.error_statuses else 404)
        content = server.files[name]
        if start >= len(content) > 0:
            return self.send_error(416)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(content) - start)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        body = content[start:][: server.byte_limits.pop(0) if server.byte_limits else None]
        server.bytes_sent += len(body)
        self.wfile.write(body)
        if server.should_stall and start + len(body) < len(content):
            server.shutdown_event.wait()
        return None

    def end_headers(self):
        if self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)
        super().end_headers()

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    """A file server with fault injection, which runs in a background thread.

    Attributes:
        files: The content of each file, by name.
        requested_names: The file name of each request so far.
        bytes_sent: The total size of the file content sent so far.
        error_statuses: The HTTP statuses of the next responses, used from last to first.
        byte_limits: The byte count after which each of the next response bodies is truncated.
        should_stall: Whether the connection stays open after a truncated body.
        supports_ranges: Whether the `Range` header is applied.
        retry_after: The `Retry-After` header of all responses, or `None`.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), FileRequestHandler)
        self.files = {}
        self.requested_names = []
        self.bytes_sent = 0
        self.error_statuses = []
        self.byte_limits = []
        self.should_stall = False
        self.supports_ranges = True
        self.retry_after = None
        self.shutdown_event = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add_file(self, name, content, algorithm="sha256"):
        """Serve `content` as the file `name`, and return its `Download`."""
        self.files[name] = content
        checksum = hashlib.new(algorithm, content).hexdigest()
        return Download(f"{self.url}/{name}", checksum, algorithm)

    def close(self):
        self.shutdown_event.set()
        self.shutdown()
        self.server_close()


def serve_downloads(server, monkeypatch, name, files, real_file_names=()):
    """Serve `files`, and redirect the downloads of the image set `name` to them.

    The files in `real_file_names` keep the catalog's checksums.
    """
    downloads = []
    for download in IMAGE_SETS[name].downloads:
        file_name = download.url.rpartition("/")[2]
        local_download = server.add_file(file_name, files[file_name], download.algorithm)
        if file_name in real_file_names:
            local_download = download._replace(url=local_download.url)
        downloads.append(local_download)
    monkeypatch.setitem(IMAGE_SETS, name, replace(IMAGE_SETS[name], downloads=downloads))


def serve_to_tfds(server, monkeypatch, name, files):
    """Serve `files`, and redirect the TFDS builder of the image set `name` to them."""
    import tensorflow_datasets as tfds

    builder_class = tfds.builder_cls(IMAGE_SETS[name].tfds_name)
    assert set(files) == {urlsplit(url).path.rpartition("/")[2] for url in builder_class.url_infos}
    url_infos = {}
    for file_name, content in files.items():
        url, checksum, _ = server.add_file(file_name, content)
        url_infos[url] = tfds.download.checksums.UrlInfo(len(content), checksum, file_name)
    monkeypatch.setattr(builder_class, "url_infos", url_infos)
    if name.endswith("mnist"):
        monkeypatch.setattr(builder_class, "URL", server.url)
    else:
        cifar_info = builder_class._cifar_info.fget(builder_class)._replace(url=url)
        monkeypatch.setattr(builder_class, "_cifar_info", cifar_info)
