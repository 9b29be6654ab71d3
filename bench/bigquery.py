"""Measures the BigQuery connectors: how fast each read path is, and how much of a table a MERGE names.

Usage: bigquery.py read|pruning DICE. Run it with a Python that has the packages listed in tests/emulators.
"""

import json
import os
import random
import re
import shutil
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

EMULATORS = Path(__file__).parent.parent / "tests" / "emulators"
READ_ROWS = 10_000_000
READ_RUNS = 5
DAYS, ROWS_A_DAY = 365, 2_000


@contextmanager
def serving(script: Path, *arguments: object) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        [sys.executable, "-B", script, *map(str, arguments)], stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def run(dice: str, work: Path, job: dict[str, Any]) -> tuple[Any, tuple[float, float, float]]:
    """The first table's report; and the seconds, the CPU seconds and the peak megabytes of the run."""
    (work / "job.json").write_text(json.dumps(job))
    started = time.monotonic()
    command = [dice, "run", str(work / "job.json"), "--json"]
    child = subprocess.Popen(command, env={"DICE_HOME": str(work / "home")}, stdout=subprocess.PIPE)
    assert child.stdout
    report = json.load(child.stdout)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, report
    return report["tables"][0], (time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000)


def checksum(files: str) -> str:
    """In a process of its own: a child's peak memory starts at its parent's."""
    query = f"SELECT count(*), sum(hash(t::VARCHAR)) FROM '{files}' AS t"
    return subprocess.check_output(
        [sys.executable, "-c", f"import duckdb; print(duckdb.execute({query!r}).fetchall())"], text=True
    ).splitlines()[-1]


def read(dice: str, work: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        buckets_port = free.getsockname()[1]
    with (
        serving(EMULATORS / "cloud_storage.py", work / "buckets", buckets_port),
        serving(Path(__file__).with_name("bigquery_stand_in.py"), work, READ_ROWS) as stand_in,
    ):
        assert stand_in.stdout
        ports = [*stand_in.stdout.readline().split(), buckets_port]
        endpoints = {
            key: f"http://127.0.0.1:{port}"
            for key, port in zip(["endpoint", "storage_endpoint", "gcs_endpoint"], ports, strict=True)
        }
        expected = checksum(f"{work}/*.parquet")
        for path in ("storage", "export"):
            source = {"type": "bigquery", "project": "p", "dataset": "d", "staging": "gs://b", "read": path} | endpoints
            costs = []
            for _ in range(READ_RUNS):
                for folder in ("home", "out"):
                    shutil.rmtree(work / folder, ignore_errors=True)
                costs.append(
                    run(dice, work, {"name": path, "source": source, "targets": [{"type": "files", "url": "out"}]})[1]
                )
            assert checksum(f"{work}/out/events/**/*.parquet") == expected
            wall, cpu, memory = (statistics.median(column) for column in zip(*costs, strict=True))
            print(f"{path}: {wall:.1f} s (slowest {max(costs)[0]:.1f}), {cpu:.1f} s of CPU, {memory:.0f} MB")


def add_days(source: sqlite3.Connection, days: range) -> None:
    rows = ((day * ROWS_A_DAY + n, day) for day in days for n in range(ROWS_A_DAY))
    source.executemany("INSERT INTO t VALUES (?, date('2024-01-01', ? || ' days'), 'old')", rows)


def prune(dice: str, work: Path, url: str, case: str, updated: list[int], moved: list[int]) -> None:
    def call(path: str, body: object = None) -> Any:
        data = json.dumps(body).encode() if body else None
        headers = {"Content-Type": "application/json"}
        with urllib.request.urlopen(
            urllib.request.Request(f"{url}/bigquery/v2/projects/test-project/{path}", data, headers)
        ) as reply:
            return json.load(reply)

    def count(condition: str) -> int:
        query = f"SELECT COUNT(*) FROM {work.name}.t AS _target WHERE {condition}"
        return int(call("queries", {"query": query, "useLegacySql": False})["rows"][0]["f"][0]["v"])

    work.mkdir()
    target = {"type": "bigquery", "project": "test-project", "dataset": work.name, "endpoint": url}
    job = {
        "name": "pruning",
        "source": {"type": "sqlite", "url": "t.db"},
        "defaults": {"partition_by": "d"},
        "targets": [target],
    }
    with sqlite3.connect(work / "t.db") as source:
        source.execute("CREATE TABLE t (id integer PRIMARY KEY, d date, v text)")
        add_days(source, range(DAYS))
    run(dice, work, job)
    with source:
        add_days(source, range(DAYS, DAYS + 7))
        source.execute("UPDATE t SET v = 'new' WHERE id >= ?", [DAYS * ROWS_A_DAY])
        source.executemany("UPDATE t SET v = 'new' WHERE id = ?", zip(updated))
        source.executemany("UPDATE t SET v = 'new', d = '2025-01-01' WHERE id = ?", zip(moved))
    first, last, changed = source.execute("SELECT min(d), max(d), count(*) FROM t WHERE v = 'new'").fetchone()
    recipe = f"d BETWEEN '{first}' AND '{last}'"
    stranded = count(f"id IN ({', '.join(map(str, updated + moved))}) AND NOT {recipe}")

    [delivery] = run(dice, work, job)[0]["targets"]
    merge = call(f"jobs/{delivery['billing']['job_ids'][-1]}")["configuration"]["query"]["query"]
    [partitions] = re.findall(r"AND (\(_target\.`d` .*)", merge)
    assert (delivery["action"], count("TRUE"), count("v = 'new'")) == ("merge", (DAYS + 7) * ROWS_A_DAY, changed)
    wrong = f", leaving {stranded} duplicates" if stranded else ""
    print(f"{case}: unpruned {count('TRUE')}; range recipe {count(recipe)}{wrong}; dice {count(partitions)}")


def pruning(dice: str, work: Path) -> None:
    pick, ids = random.Random(1).sample, range(DAYS * ROWS_A_DAY)
    cases: list[tuple[str, list[int], list[int]]] = [
        ("a week, and updates over the last 60 days", pick(ids[-60 * ROWS_A_DAY :], 1200), []),
        ("a week, and five stray old rows", pick(ids, 5), []),
        ("a week, and five old rows that move into it", [], pick(ids, 5)),
    ]
    with serving(EMULATORS / "google_cloud.py", work) as emulator:
        ports = work / "ports"
        while not ports.exists() or not ports.read_text():
            assert emulator.poll() is None
            time.sleep(0.1)
        for n, case in enumerate(cases):
            prune(dice, work / f"case_{n}", f"http://127.0.0.1:{ports.read_text().split()[0]}", *case)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("read", "pruning"):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        {"read": read, "pruning": pruning}[sys.argv[1]](sys.argv[2], Path(folder))
