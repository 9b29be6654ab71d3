"""A private Postgres server on loopback for the benchmarks.

Usage: lab.py up | down. Needs Debian's `postgresql`. Data goes to $DICE_LAB, by default in the temporary folder.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

HOME = Path(os.environ.get("DICE_LAB", Path(tempfile.gettempdir()) / "dice-lab"))
PORT = 25432
SMALL_TABLES = 200

LINEITEM_KEY = "l_orderkey, l_linenumber"
LINEITEM = """
    l_orderkey bigint, l_partkey bigint, l_suppkey bigint, l_linenumber integer,
    l_quantity decimal(15,2), l_extendedprice decimal(15,2), l_discount decimal(15,2), l_tax decimal(15,2),
    l_returnflag varchar(1), l_linestatus varchar(1), l_shipdate date, l_commitdate date, l_receiptdate date,
    l_shipinstruct varchar(25), l_shipmode varchar(10), l_comment varchar(44)"""


def url(database: str) -> str:
    return f"postgresql://postgres@127.0.0.1:{PORT}/{database}"


def psql(database: str, *statements: str) -> str:
    flags = [flag for statement in statements for flag in ("-c", statement)]
    command = ["psql", "-XqAt", "-v", "ON_ERROR_STOP=1", url(database), *flags]
    return subprocess.check_output(command, text=True, env=os.environ | {"PGOPTIONS": "-c client_min_messages=error"})


def fresh_database(name: str) -> None:
    psql("postgres", f"DROP DATABASE IF EXISTS {name} WITH (FORCE)", f"CREATE DATABASE {name}")


def lineitem() -> list[str]:
    generator = Path(sys.executable).parent / "tpchgen-cli"
    subprocess.run([generator, "csv", "-s", "1", "--tables=lineitem", f"--output-dir={HOME}/tpch"], check=True)
    return [
        f"CREATE TABLE lineitem ({LINEITEM})",
        f"\\copy lineitem FROM '{HOME}/tpch/lineitem.csv' CSV HEADER",
        f"ALTER TABLE lineitem ADD PRIMARY KEY ({LINEITEM_KEY})",
    ]


def uuid_lineitem() -> list[str]:
    return [*lineitem()[:2], "ALTER TABLE lineitem ADD id uuid PRIMARY KEY DEFAULT gen_random_uuid()"]


def small_tables() -> list[str]:
    columns = "id bigint PRIMARY KEY, name text, amount numeric(12,2), seen timestamptz"
    rows = "i, md5(i::text), i / 7.0, timestamptz '2024-01-01Z' + i * interval '1 min' FROM generate_series(1, 1000) i"
    return [f"CREATE TABLE t{n} ({columns}); INSERT INTO t{n} SELECT {rows}" for n in range(SMALL_TABLES)]


def events(count: int) -> list[str]:
    rows = f"i AS id, i % 1000 AS n, 'row ' || i AS note FROM (SELECT generate_series(1, {count}::bigint) i) series"
    return [f"CREATE UNLOGGED TABLE events AS SELECT {rows}", "ALTER TABLE events ADD PRIMARY KEY (id)"]


def wide_table() -> list[str]:
    megabyte = "SELECT string_agg(md5(i::text), '') AS filler FROM generate_series(1, 32768) i"
    return [
        "CREATE UNLOGGED TABLE documents (id bigint PRIMARY KEY, note text, body text)",
        "ALTER TABLE documents ALTER body SET STORAGE EXTERNAL",
        f"INSERT INTO documents SELECT i, '', i || filler FROM generate_series(1, 2000) i, ({megabyte}) one",
    ]


DATABASES: dict[str, Callable[[], list[str]]] = {
    "src": lineitem,
    "uuid": uuid_lineitem,
    "small": small_tables,
    "short": lambda: events(600_000),
    "medium": lambda: events(6_000_000),
    "long": lambda: events(60_000_000),
    "wide": wide_table,
}


def require(database: str) -> None:
    """Loads a database the first time that a race needs it."""
    if not psql("postgres", f"SELECT 1 FROM pg_database WHERE datname = '{database}'"):
        fresh_database("loading")
        psql("loading", *DATABASES[database](), "VACUUM FREEZE ANALYZE")
        psql("postgres", f"ALTER DATABASE loading RENAME TO {database}")


def as_server(program: str, *arguments: str) -> None:
    binary = max(Path("/usr/lib/postgresql").glob(f"*/bin/{program}"))
    user = "postgres" if os.geteuid() == 0 else None
    subprocess.run([binary, "-D", HOME / "pg", *arguments], check=True, user=user, cwd=HOME, stdout=subprocess.DEVNULL)


def up() -> None:
    data = HOME / "pg"
    if not data.exists():
        data.mkdir(parents=True)
        if os.geteuid() == 0:
            shutil.chown(data, "postgres")
        as_server("initdb", "-A", "trust", "-U", "postgres", "-E", "UTF8")
    settings = "-c listen_addresses=127.0.0.1 -c shared_buffers=3GB -c max_wal_size=8GB -c wal_level=logical"
    as_server("pg_ctl", "-o", f"-p {PORT} -k {data} {settings}", "-l", str(data / "log"), "-w", "start")


if __name__ == "__main__":
    if sys.argv[1:] == ["up"]:
        up()
    elif sys.argv[1:] == ["down"]:
        as_server("pg_ctl", "-m", "fast", "stop")
    else:
        sys.exit(__doc__)
