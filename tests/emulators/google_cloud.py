"""Runs the third-party BigQuery emulator `local-bigquery` and our fake of Cloud Storage, on free loopback ports.

Usage: google_cloud.py FOLDER. Once they are ready, FOLDER/ports has the ports of BigQuery's REST API, its Storage
API and Cloud Storage. The project is `test-project`, and the buckets are in FOLDER/buckets.
"""

import importlib
import os
import socket
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloud_storage

FOLDER = Path(sys.argv[1]).resolve()
FOLDER.mkdir(parents=True, exist_ok=True)
os.environ |= {"HOME": str(FOLDER), "GCS_LOCAL_ROOT": str(FOLDER / "buckets")}


def install_extensions() -> None:
    """From their wheels, since DuckDB would otherwise download them."""
    import duckdb

    for name in ("avro", "ducklake", "httpfs", "icu", "spatial"):
        package = Path(importlib.import_module(f"duckdb_extension_{name}").__path__[0])
        duckdb.execute(f"INSTALL '{next(package.rglob('*.duckdb_extension'))}'")


def allow_merge_in_transactions() -> None:
    """The emulator probes for an open transaction with BEGIN, which on this DuckDB aborts it."""
    import duckdb
    from local_bigquery.jobs import merge

    class InTransaction:
        def __init__(self, cursor: Any) -> None:
            self.cursor = cursor

        def execute(self, sql: str, *values: Any) -> Any:
            if sql == "BEGIN":
                raise duckdb.TransactionException("a transaction is open")
            return self.cursor.execute(sql, *values)

    def run(cursor: Any, *rest: Any) -> Any:
        ids = {cursor.execute("SELECT current_transaction_id()").fetchone() for _ in range(2)}
        return original(InTransaction(cursor) if len(ids) == 1 else cursor, *rest)

    original, merge.run = merge.run, run


def take_partition_filters_from_merge_conditions() -> None:
    """BigQuery does. The emulator splits a MERGE into queries and wants a WHERE in each, so that none could pass."""
    from local_bigquery.jobs import merge
    from local_bigquery.sql.rules import tables
    from sqlglot import exp

    merging = threading.local()

    def run(cursor: Any, statement: Any, context: Any) -> Any:
        merging.filter = exp.Where(this=statement.args["on"].copy())
        try:
            return run_merge(cursor, statement, context)
        finally:
            del merging.filter

    def check(statement: Any, *rest: Any) -> Any:
        return check_table(getattr(merging, "filter", statement), *rest)

    run_merge, merge.run = merge.run, run
    check_table, tables._check = tables._check, check


def send_rows_in_blocks() -> None:
    """As BigQuery does. The emulator sends a stream as one block, which leaves no offset to resume from."""
    import pyarrow
    from google.cloud.bigquery_storage_v1 import types
    from local_bigquery.grpc import read

    def read_rows(request: Any) -> Iterator[Any]:
        for whole in list(original(request)):
            schema = pyarrow.ipc.read_schema(pyarrow.py_buffer(whole.arrow_schema.serialized_schema))
            rows = pyarrow.ipc.read_record_batch(whole.arrow_record_batch.serialized_record_batch, schema)
            for start in range(0, len(rows), 10_000):
                block = rows.slice(start, 10_000)
                message = {"serialized_record_batch": block.serialize().to_pybytes()}
                yield types.ReadRowsResponse(row_count=len(block), arrow_record_batch=message)

    original, read.read_rows = read.read_rows, read_rows


def main() -> None:
    import uvicorn
    from local_bigquery import app
    from local_bigquery.engine import database
    from local_bigquery.grpc import server
    from local_bigquery.settings import settings

    settings.data_dir, settings.default_project_id = FOLDER / "data", "test-project"
    database.connection()
    _running, storage_port = server.start("127.0.0.1", 0)
    buckets = cloud_storage.server(FOLDER / "buckets")
    threading.Thread(target=buckets.serve_forever, daemon=True).start()
    rest = socket.create_server(("127.0.0.1", 0))
    rest.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    (FOLDER / "ports").write_text(f"{rest.getsockname()[1]} {storage_port} {buckets.server_port}\n")
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=600)).run([rest])


install_extensions()
allow_merge_in_transactions()
take_partition_filters_from_merge_conditions()
send_rows_in_blocks()
main()
