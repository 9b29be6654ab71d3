"""A fake of the part of Cloud Storage's XML API that dice uses. `gs://BUCKET/NAME` is the file ROOT/BUCKET/NAME.

Usage: cloud_storage.py ROOT PORT
"""

import os
import sys
import tempfile
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

# Small, so that clients have to follow the continuation tokens.
PAGE_SIZE = 5


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    root: Path

    def log_message(self, format: str, *arguments: object) -> None:
        pass

    @property
    def file(self) -> Path:
        file = (self.root / unquote(urlsplit(self.path).path).lstrip("/")).resolve()
        file.relative_to(self.root)
        return file

    def begin(self, status: int, length: int = 0) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.send_header("ETag", '"any"')
        self.send_header("Last-Modified", formatdate(usegmt=True))
        self.end_headers()

    def do_PUT(self) -> None:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self.root, delete=False) as upload:
            upload.write(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            (os.link if self.headers["x-goog-if-generation-match"] == "0" else os.replace)(upload.name, self.file)
            self.begin(200)
        except FileExistsError:
            self.begin(412)
        finally:
            Path(upload.name).unlink(missing_ok=True)

    def do_DELETE(self) -> None:
        existed = self.file.is_file()
        self.file.unlink(missing_ok=True)
        self.begin(204 if existed else 404)

    def do_GET(self) -> None:
        query = dict(parse_qsl(urlsplit(self.path).query))
        if "list-type" in query:
            page = self.listing(query).encode()
            self.begin(200, len(page))
            self.wfile.write(page)
        elif self.file.is_file():
            with self.file.open("rb") as content:
                self.begin(200, os.fstat(content.fileno()).st_size)
                self.connection.sendfile(content)
        else:
            self.begin(404)

    def listing(self, query: dict[str, str]) -> str:
        prefix, entries = query.get("prefix", ""), {}
        for folder, _, files in os.walk(self.file / prefix):
            for name in (str(Path(folder, file).relative_to(self.file)) for file in files):
                child, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and "delimiter" in query:
                    entries[prefix + child] = (
                        f"<CommonPrefixes><Prefix>{escape(prefix + child)}/</Prefix></CommonPrefixes>"
                    )
                else:
                    details = "<Size>0</Size><LastModified>2020-01-01T00:00:00Z</LastModified>"
                    entries[name] = f"<Contents><Key>{escape(name)}</Key>{details}</Contents>"
        names = sorted(name for name in entries if name > query.get("continuation-token", ""))
        page = "".join(entries[name] for name in names[:PAGE_SIZE])
        if len(names) > PAGE_SIZE:
            page += f"<NextContinuationToken>{escape(names[PAGE_SIZE - 1])}</NextContinuationToken>"
        return f"<ListBucketResult>{page}</ListBucketResult>"


def server(root: Path, port: int = 0) -> ThreadingHTTPServer:
    root.mkdir(parents=True, exist_ok=True)
    Handler.root = root.resolve()
    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    server(Path(sys.argv[1]), int(sys.argv[2])).serve_forever()
