use serde_json::json;

use super::mirror;
use crate::support::{Database, Folder, Place, Postgres, Project, Sqlite};

/// Each type, with values as SQL literals.
const VALUES: &[(&str, &[&str])] = &[
    ("boolean", &["true", "false"]),
    ("smallint", &["-32768", "32767"]),
    ("bigint", &["-9223372036854775808", "9223372036854775807"]),
    ("real", &["NaN", "-Infinity", "-0", "1e-45", "0.1"]),
    ("double precision", &["NaN", "Infinity", "1.7976931348623157e308", "0.30000000000000004"]),
    ("numeric", &["1e45", "1e-25", "7", "7.00", "NaN", "-Infinity"]),
    ("numeric(6,1)", &["NaN", "0", "-99999.9", "0.1"]),
    ("numeric(18,0)", &["999999999999999999", "100000000000", "NaN"]),
    ("numeric(38,37)", &["9.9999999999999999999999999999999999999", "-1e-37", "NaN"]),
    ("numeric(60,10)", &["12345678901234567890123456789012345678901234567890.0123456789"]),
    ("numeric(5,-3)", &["99999000"]),
    ("numeric(2,5)", &["0.00099"]),
    ("money", &["-92233720368547758.08", "0.01"]),
    ("text", &["", "NULL", "\\N", "a\tb\nc\r\\", "名前 🎲"]),
    ("character(4)", &["a", ""]),
    ("character varying(3)", &["a  "]),
    ("\"char\"", &["x"]),
    ("name", &["n"]),
    ("bytea", &["\\x", "\\x00ff5c"]),
    ("date", &["infinity", "-infinity", "4713-01-01 BC", "5874897-12-31", "0001-01-01"]),
    ("time", &["24:00:00", "00:00:00.000001"]),
    ("timetz", &["01:02:03.5-03:30"]),
    ("timestamp(3)", &["infinity", "-infinity", "9999-12-31 23:59:59.999", "0001-01-01", "0044-03-15 12:00 BC"]),
    ("timestamp", &["294276-12-31 23:59:59.999999"]),
    (
        "timestamptz",
        &["2030-05-06 01:02:03.123456-03:30", "1800-01-01 00:00+00", "-infinity", "0044-03-15 12:00+00 BC"],
    ),
    ("interval", &["-1 year +2 days -03:04:05.000006", "178000000 years", "0", "36 hours"]),
    ("uuid", &["00112233-4455-6677-8899-aabbccddeeff"]),
    ("json", &["{\"b\": 1,  \"b\": 9007199254740993}", "null"]),
    ("jsonb", &["{\"n\": 9007199254740993, \"s\": \"\\t\"}", "null"]),
    ("xml", &["<a>b</a>"]),
    ("integer[]", &["{}", "{1,NULL}"]),
    ("bigint[]", &["{1}", "{{1,2},{3,4}}", "[0:1]={1,2}"]),
    ("text[]", &["{\"\",NULL,\"NULL\",\"a,b\",\"\\\\\\\"\"}"]),
    ("numeric(4,2)[]", &["{1.5,NaN}"]),
    ("numeric[]", &["{1.50}"]),
    ("timestamptz[]", &["{infinity,\"2030-01-01 00:00+02\"}"]),
    ("bytea[]", &["{\"\\\\x00\"}"]),
    ("jsonb[]", &["{\"{\\\"a\\\": 1}\"}"]),
    ("interval[]", &["{\"1 day\"}"]),
    ("box[]", &["{(1,1),(0,0);(2,2),(1,1)}"]),
    ("mood", &["so so"]),
    ("mood[]", &["{\"so so\",ok}"]),
    ("price", &["1.50"]),
    ("price[]", &["{1.50}"]),
    ("pair", &["(,)", "(1,\"a b\")"]),
    ("pair[]", &["{\"(1,x)\"}"]),
    ("int4range", &["empty", "[1,5)"]),
    ("tstzrange", &["[2030-01-01 00:00+05,infinity)"]),
    ("int4multirange", &["{[1,2),[5,9)}"]),
    ("inet", &["192.0.2.1", "2001:db8::1/64"]),
    ("macaddr", &["08:00:2b:01:02:03"]),
    ("bit(3)", &["010"]),
    ("varbit", &["", "1"]),
    ("tsvector", &["a:1 fat:2A"]),
    ("point", &["(0.1,1e300)"]),
    ("oid", &["4294967295"]),
    ("int2vector", &["1 2"]),
    ("regclass", &["pg_class"]),
    ("pg_lsn", &["16/B374D848"]),
    ("citext", &["MiXed"]),
    ("hstore", &["a=>NULL"]),
];

/// Each type goes into a keyless table of its own, which takes binary COPY where there is one and deletes
/// by value, and into one with a column that forces text COPY.
#[test]
#[ignore = "needs Postgres: use tests/run"]
fn every_type_gives_back_equal_values() {
    let (source, target, project) = mirror::<Postgres>(
        "CREATE TYPE mood AS ENUM ('ok', 'so so'); CREATE DOMAIN price AS numeric(5,2); CREATE TYPE pair AS (n int, s text);
         CREATE EXTENSION citext; CREATE EXTENSION hstore",
    );
    target.sql("CREATE EXTENSION citext");
    for (i, (name, values)) in VALUES.iter().enumerate() {
        let rows: String = values.iter().map(|value| format!(", ($v${value}$v$)")).collect();
        source.sql(&format!(
            "CREATE TABLE alone_{i} (v {name}); INSERT INTO alone_{i} VALUES (NULL) {rows}; INSERT INTO alone_{i} TABLE alone_{i};
             CREATE TABLE mixed_{i} AS SELECT v, '1 day'::interval AS other FROM alone_{i}"
        ));
    }
    // Later sessions spell values in other ways than these two do, and than each other.
    for (database, zone, style) in
        [(&source, "Asia/Kolkata", "sql_standard"), (&target, "America/Los_Angeles", "iso_8601")]
    {
        for setting in [
            &format!("TimeZone = '{zone}'"),
            &format!("IntervalStyle = {style}"),
            "DateStyle = 'SQL, DMY'",
            "extra_float_digits = -3",
        ] {
            database.sql(&format!("ALTER DATABASE {} SET {setting}", database.name));
        }
    }
    let compare = || {
        for (table, name) in
            VALUES.iter().enumerate().flat_map(|(i, v)| ["alone", "mixed"].map(|t| (format!("{t}_{i}"), v.0)))
        {
            assert_eq!(target.table(&table), source.table(&table), "{name} in {table}");
        }
    };
    project.sync();
    compare();
    assert!(!project.sync().text.contains("\"action\": \"reload\""));
    for (i, (_, values)) in VALUES.iter().enumerate() {
        source.sql(&format!("DELETE FROM alone_{i} WHERE ctid <= '(0,{})'", values.len() + 1));
    }
    assert!(!project.sync().text.contains("\"action\": \"reload\""));
    compare();

    let declared = |database: &Postgres, name: &str| {
        let i = VALUES.iter().position(|(other, _)| *other == name).unwrap();
        database.query(&format!("SELECT format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = 'alone_{i}'::regclass AND attnum = 1"))
    };
    for name in ["numeric(6,1)", "character(4)", "jsonb", "bigint[]", "tstzrange", "money", "timestamp(3)", "citext"] {
        assert_eq!(declared(&target, name), declared(&source, name));
    }
    assert_eq!(
        ["mood", "hstore", "price"].map(|name| declared(&target, name).remove(0)),
        ["text", "text", "numeric(5,2)"]
    );
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn parquet_gets_exact_values_or_the_declared_policy() {
    let (source, target, mut project) = mirror::<Folder>(
        "CREATE TABLE t (id int PRIMARY KEY, d numeric(6,1), n numeric, at date, tags text[]);
         INSERT INTO t VALUES (1, -0.5, 1e-25, '9999-12-31', '{a,NULL}')",
    );
    project.sync();
    let first = "1|-0.5|0.0000000000000000000000001|9999-12-31|[\"a\", null]";
    assert_eq!(target.table("t"), [first]);
    source.sql("INSERT INTO t VALUES (2, 'NaN', 'NaN', '-infinity', NULL)");
    project.run(&[]).exits(1).says("key (id=2): column d: this target cannot hold NaN").says("out_of_range");
    assert_eq!(target.table("t"), [first]);
    for (policy, row) in [("null", "2|~|NaN|~|~"), ("clamp", "2|~|NaN|0001-01-01|~")] {
        project.job["defaults"] = json!({ "out_of_range": policy });
        assert_eq!(project.sync().report["tables"][0]["targets"][0]["out_of_range"], 2);
        assert_eq!(target.table("t"), [first, row]);
    }
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn sqlite_gets_exact_values_and_gives_them_back() {
    let (source, middle, project) = mirror::<Sqlite>(
        "CREATE TABLE t (d numeric(30,2), n numeric, f float8, at timestamptz, b bool);
         INSERT INTO t VALUES (12345678901234567890.10, 1e45, 'NaN', '2030-01-01 00:00:00.5+01', true)",
    );
    project.sync();
    assert_eq!(
        middle.table("t"),
        [format!("12345678901234567890.10|1{}|NaN|2029-12-31 23:00:00.500000+00:00|1", "0".repeat(45))]
    );
    let back = Postgres::new();
    Project::new(middle.config(), &[back.config()]).sync();
    assert_eq!(back.table("t"), source.table("t"));
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_nul_character_is_refused_by_name() {
    let (source, target) = (Sqlite::new(), Postgres::new());
    source.sql("CREATE TABLE t (id integer PRIMARY KEY, s text); INSERT INTO t VALUES (4, 'x' || char(0) || 'y')");
    Project::new(source.config(), &[target.config()])
        .run(&[])
        .exits(1)
        .says("key (id=4): column s: Postgres cannot store");
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_widened_column_is_widened_in_the_target() {
    let (source, target, project) =
        mirror::<Postgres>("CREATE TABLE t (id int PRIMARY KEY, s varchar(2)); INSERT INTO t VALUES (1, 'ab')");
    project.sync();
    source.sql(
        "ALTER TABLE t ALTER s TYPE varchar(9), ALTER id TYPE bigint; INSERT INTO t VALUES (5000000000, 'abcdefg')",
    );
    project.sync();
    assert_eq!(target.table("t"), ["1|ab", "5000000000|abcdefg"]);
}
