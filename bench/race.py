"""Times dice and its peers in turns, checks every result against the source, and prints medians."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import lab
import peers

WORK = lab.HOME / "work"
PARQUET = str(WORK / "out")
POSTGRES = lab.url("dst")


@dataclass
class Race:
    database: str
    table: str
    target: str
    peers: tuple[str, ...] = ("duckdb",)
    key: str = "id"
    # Run between an untimed load and the timed run.
    change: str | None = None
    # How often the change is made and synced before that.
    earlier_commits: int = 0


def some_lineitems(percent: float) -> str:
    return f"({lab.LINEITEM_KEY}) IN (SELECT {lab.LINEITEM_KEY} FROM lineitem TABLESAMPLE BERNOULLI ({percent}))"


# Updates 0.08% of the rows, deletes 0.01% and inserts 0.01%, all over the table.
SCATTERED = f"""
    UPDATE lineitem SET l_comment = md5(random()::text) WHERE {some_lineitems(0.08)};
    UPDATE lineitem SET l_linenumber = 100 + random() * 2000000000 WHERE {some_lineitems(0.01)}"""
SCATTERED_UUID = SCATTERED.replace("l_linenumber = 100 + random() * 2000000000", "id = gen_random_uuid()")
RENOTE = "UPDATE {} SET note = random()::text WHERE random() < {}"
FEW = "UPDATE events SET n = n + 1 WHERE id IN (SELECT (random() * 600000)::int FROM generate_series(1, 20))"

RACES = {
    "pg-parquet": Race("src", "lineitem", PARQUET),
    "pg-pg": Race("src", "lineitem", POSTGRES, key=lab.LINEITEM_KEY),
    "many-tables": Race("small", "*", POSTGRES),
    "resync": Race("src", "lineitem", POSTGRES, ("duckdb-diff",), lab.LINEITEM_KEY, SCATTERED),
    "resync-uuid": Race("uuid", "lineitem", POSTGRES, ("duckdb-diff",), "id", SCATTERED_UUID),
    "resync-view": Race("src", "lineitem_view", POSTGRES, ("duckdb-diff",), lab.LINEITEM_KEY, SCATTERED),
    "unchanged": Race("small", "*", POSTGRES, (), change="SELECT"),
    "young": Race("short", "events", POSTGRES, (), change=FEW, earlier_commits=10),
    "aged": Race("short", "events", POSTGRES, (), change=FEW, earlier_commits=1000),
    # These show peak memory.
    "medium-resync": Race("medium", "events", POSTGRES, (), change=RENOTE.format("events", 0.001)),
    "long": Race("long", "events", PARQUET, ()),
    "long-resync": Race("long", "events", POSTGRES, (), change=RENOTE.format("events", 0.001)),
    "wide": Race("wide", "documents", PARQUET, ()),
    "wide-pg": Race("wide", "documents", POSTGRES, ()),
    "wide-resync": Race("wide", "documents", PARQUET, (), change=RENOTE.format("documents", 0.5)),
}


@dataclass
class Cost:
    wall: float
    # The tool's own, without the server's.
    cpu: float
    peak_mb: float


def timed(command: list[str]) -> Cost:
    """Uses GNU time, because a child forked from here would start at this process's peak memory."""
    started = time.perf_counter()
    environment = os.environ | {"DICE_HOME": str(WORK / "home")}
    measured = ["time", "-f", "%U %S %M", "-o", "cost", *command]
    subprocess.run(measured, cwd=WORK, env=environment, stdout=subprocess.DEVNULL, check=True)
    wall = time.perf_counter() - started
    user, system, peak_kib = map(float, (WORK / "cost").read_text().split())
    return Cost(wall, user + system, peak_kib * 1024 / 1e6)


def command(who: str, race: Race, dice: str) -> list[str]:
    if who != "dice":
        script = str(Path(peers.__file__).resolve())
        return [sys.executable, script, who, lab.url(race.database), race.target, race.table, race.key]
    source = {"type": "postgres", "url": lab.url(race.database), "tables": [race.table]}
    target = {"type": "postgres" if peers.is_url(race.target) else "files", "url": race.target}
    defaults = {"key": race.key.split(", ")} if race.table.endswith("_view") else {}
    job = {"name": "race", "source": source, "defaults": defaults, "targets": [target]}
    (WORK / "job.json").write_text(json.dumps(job))
    return [dice, "run", "job.json"]


def check(race: Race) -> None:
    """Compares the row count and a hash of every value, as DuckDB reads both sides."""
    db = peers.attach(lab.url(race.database), race.target)
    for table in [f"t{n}" for n in range(lab.SMALL_TABLES)] if race.table == "*" else [race.table]:
        copy = f"dst.{table}" if peers.is_url(race.target) else f"read_parquet('{race.target}/**/*.parquet')"
        values = ", ".join(f'"{name}"::{kind}' for name, kind, *_ in db.execute(f"DESCRIBE src.{table}").fetchall())
        digest = f"SELECT count(*), sum(hash({values})) FROM "
        if db.execute(digest + f"src.{table}").fetchone() != db.execute(digest + copy).fetchone():
            sys.exit(f"{table} differs from its source")


def one_run(who: str, race: Race, dice: str) -> Cost:
    shutil.rmtree(WORK, ignore_errors=True)
    Path(PARQUET).mkdir(parents=True)
    lab.fresh_database("dst")
    if race.change:
        timed(command("dice" if who == "dice" else "duckdb", race, dice))
        for _ in range(race.earlier_commits):
            lab.psql(race.database, race.change)
            timed(command(who, race, dice))
        lab.psql("dst", "VACUUM ANALYZE")
        lab.psql(race.database, race.change)
    lab.psql("postgres", "CHECKPOINT")
    cost = timed(command(who, race, dice))
    check(race)
    return cost


def run(name: str, dice: str, rounds: int) -> None:
    race = RACES[name]
    lab.require(race.database)
    if race.table.endswith("_view"):
        lab.psql(race.database, f"CREATE OR REPLACE VIEW {race.table} AS TABLE {race.table.removesuffix('_view')}")
    costs: dict[str, list[Cost]] = {who: [] for who in ("dice", *race.peers)}
    for who in list(costs) * rounds:
        costs[who].append(one_run(who, race, dice))
    for who, runs in costs.items():
        wall, cpu = statistics.median(run.wall for run in runs), statistics.median(run.cpu for run in runs)
        peak = max(run.peak_mb for run in runs)
        print(f"{name:12} {who:12} {wall:7.2f} s wall {cpu:7.2f} s CPU {peak:6.0f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", default=list(RACES), help=", ".join(RACES))
    parser.add_argument("--dice", type=os.path.abspath, required=True, help="a release build")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for chosen in options.races:
        run(chosen, options.dice, options.rounds)
