"""Serves one table as BigQuery would, from ready Arrow blocks and Parquet files, so that a read times dice alone.

Usage: bigquery_stand_in.py FOLDER ROWS. Prints the ports of the REST and the Storage API once it is ready. An export
appears below FOLDER/buckets.
"""

import json
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import duckdb
import grpc
import pyarrow.parquet
from google.cloud.bigquery_storage_v1 import types

FOLDER, ROWS = Path(sys.argv[1]), int(sys.argv[2])
BLOCK_ROWS = 10_000
FILES = 10
COLUMNS = [
    ("id", "INTEGER", "i"),
    ("customer", "INTEGER", "(hash(i) % 1000000)::BIGINT"),
    ("amount", "NUMERIC", "((hash(i, 1) % 10000000)::DECIMAL(18, 0) * 0.01)::DECIMAL(38, 9)"),
    ("score", "FLOAT", "hash(i, 2) % 100000 / 7"),
    ("status", "STRING", "['new', 'paid', 'shipped', 'returned'][(hash(i, 3) % 4 + 1)::INT]"),
    ("note", "STRING", "md5(i::VARCHAR)"),
    ("day", "DATE", "DATE '2024-01-01' + (i % 365)::INT"),
    ("seen", "TIMESTAMP", "make_timestamptz(1700000000000000 + i * 1000003)"),
]
SELECT = ", ".join(f"{sql} AS {name}" for name, _, sql in COLUMNS)
TABLE = duckdb.execute(f"SET TimeZone = 'UTC'; SELECT {SELECT} FROM range({ROWS}) AS numbers(i)").to_arrow_table()
BLOCKS = [
    types.ReadRowsResponse.serialize(
        {"row_count": len(block), "arrow_record_batch": {"serialized_record_batch": block.serialize().to_pybytes()}}
    )
    for block in TABLE.combine_chunks().to_batches(BLOCK_ROWS)
]


class Rest(BaseHTTPRequestHandler):
    def log_message(self, format: str, *arguments: object) -> None:
        pass

    def answer(self, body: dict[str, Any]) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self) -> None:
        """One reply serves as the list of tables, the table, and its row count."""
        table = {"tableReference": {"tableId": "events"}, "type": "TABLE", "location": "US", "lastModifiedTime": "1"}
        fields = [{"name": name, "type": kind} for name, kind, _ in COLUMNS]
        size = {"numRows": str(ROWS), "totalRows": str(ROWS), "numBytes": str(TABLE.nbytes)}
        key = {"tableConstraints": {"primaryKey": {"columns": ["id"]}}}
        self.answer(table | size | key | {"tables": [table], "schema": {"fields": fields}})

    def do_POST(self) -> None:
        job = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        [uri] = job["configuration"]["extract"]["destinationUris"]
        for n in range(FILES):
            file = FOLDER / "buckets" / uri.removeprefix("gs://").replace("*", str(n))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.hardlink_to(FOLDER / f"{n}.parquet")
        self.answer(
            job | {"status": {"state": "DONE"}, "statistics": {"extract": {"destinationUriFileCounts": [FILES]}}}
        )


def create_session(request: Any, _: Any) -> Any:
    count = request.max_stream_count
    schema = {"serialized_schema": TABLE.schema.serialize().to_pybytes()}
    return types.ReadSession(arrow_schema=schema, streams=[{"name": f"{n}/{count}"} for n in range(count)])


def read_rows(request: Any, _: Any) -> Iterator[bytes]:
    n, count = map(int, request.read_stream.split("/"))
    yield from BLOCKS[n * len(BLOCKS) // count + request.offset // BLOCK_ROWS : (n + 1) * len(BLOCKS) // count]


def main() -> None:
    for n in range(FILES):
        rows = TABLE[n * ROWS // FILES : (n + 1) * ROWS // FILES]
        pyarrow.parquet.write_table(rows, FOLDER / f"{n}.parquet", compression="snappy")
    methods = {
        "CreateReadSession": grpc.unary_unary_rpc_method_handler(
            create_session, types.CreateReadSessionRequest.deserialize, types.ReadSession.serialize
        ),
        "ReadRows": grpc.unary_stream_rpc_method_handler(read_rows, types.ReadRowsRequest.deserialize),
    }
    service = grpc.method_handlers_generic_handler("google.cloud.bigquery.storage.v1.BigQueryRead", methods)
    storage, rest = grpc.server(ThreadPoolExecutor(16), [service]), ThreadingHTTPServer(("127.0.0.1", 0), Rest)
    storage_port = storage.add_insecure_port("127.0.0.1:0")
    storage.start()
    print(rest.server_port, storage_port, flush=True)
    rest.serve_forever()


main()
