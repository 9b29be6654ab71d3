"""The fastest known recipes of the fastest peer.

Usage: peers.py duckdb|duckdb-diff SOURCE_URL TARGET_URL_OR_FOLDER TABLE_OR_* KEY
"""

import sys
import sysconfig
from pathlib import Path

import duckdb


def is_url(place: str) -> bool:
    return "://" in place


def attach(source: str, target: str) -> duckdb.DuckDBPyConnection:
    """Opens DuckDB with the source as `src` and, if it is a database, the target as `dst`."""
    db = duckdb.connect(config={"autoinstall_known_extensions": False, "preserve_insertion_order": False})
    packages = Path(sysconfig.get_paths()["purelib"])
    db.execute(f"LOAD '{next(packages.glob('duckdb_extension_postgres_scanner/**/*.duckdb_extension'))}'")
    for alias, place in (("src", source), ("dst", target)):
        if is_url(place):
            db.execute(f"ATTACH '{place}' AS {alias} (TYPE postgres)")
    return db


def reload(source: str, target: str, table: str, key: str) -> None:
    """Copies everything. A database target gets its primary key, as it does from dice."""
    db = attach(source, target)
    if not is_url(target):
        db.execute(f"COPY (FROM src.{table}) TO '{target}/data.parquet' (COMPRESSION snappy)")
        return
    listing = "SELECT table_name FROM duckdb_tables() WHERE database_name = 'src' AND schema_name = 'public'"
    for name in [row[0] for row in db.execute(listing).fetchall()] if table == "*" else [table]:
        db.execute(f"CREATE OR REPLACE TABLE dst.{name} AS FROM src.{name}")
        db.execute(f"CALL postgres_execute('dst', 'ALTER TABLE {name} ADD PRIMARY KEY ({key})')")


def diff(source: str, target: str, table: str, key: str) -> None:
    """Hashes the rows of both sides, and writes those that differ."""
    db = attach(source, target)
    db.execute(f"CREATE TEMP TABLE now AS SELECT *, hash(t) AS h FROM src.{table} t")
    db.execute(f"CREATE TEMP TABLE was AS SELECT {key}, hash(t) AS h FROM dst.{table} t")
    db.execute(f"CREATE TABLE dst.stale AS SELECT {key} FROM was ANTI JOIN now USING ({key}, h)")
    db.execute(f"CREATE TABLE dst.fresh AS SELECT * EXCLUDE h FROM now ANTI JOIN was USING ({key}, h)")
    delete = f"DELETE FROM {table} WHERE ({key}) IN (SELECT {key} FROM stale)"
    apply = f"ANALYZE stale; {delete}; INSERT INTO {table} SELECT * FROM fresh; DROP TABLE stale, fresh"
    db.execute(f"CALL postgres_execute('dst', '{apply}')")


if __name__ == "__main__":
    {"duckdb": reload, "duckdb-diff": diff}[sys.argv[1]](*sys.argv[2:])
