use serde_json::json;

use super::{BigQuery, MANY, delivery};
use crate::support::{Database, Place, Postgres, Project};

/// Each column's type in Postgres, two values, its type in BigQuery, and a condition that holds of the first there.
const COLUMNS: &[(&str, &str, &str, &str, &str)] = &[
    ("boolean", "true", "false", "BOOLEAN", "@"),
    ("smallint", "-32768", "1", "INTEGER", "@ = -32768"),
    ("bigint", "9223372036854775807", "0", "INTEGER", "@ = 9223372036854775807"),
    ("real", "0.1", "'NaN'", "FLOAT", "@ = CAST('0.10000000149011612' AS FLOAT64)"),
    ("float8", "'-Infinity'", "1e-300", "FLOAT", "IS_INF(@) AND @ < 0"),
    ("numeric(5,2)", "-999.99", "0", "NUMERIC", "@ = NUMERIC '-999.99'"),
    (
        "numeric(38,9)",
        "12345678901234567890123456789.123456789",
        "0",
        "NUMERIC",
        "@ = NUMERIC '12345678901234567890123456789.123456789'",
    ),
    ("numeric(30,0)", "12345678901234567890", "0", "BIGNUMERIC", "@ = BIGNUMERIC '12345678901234567890'"),
    (
        "numeric",
        "1234567890123456789.000000000000000001",
        "7",
        "BIGNUMERIC",
        "@ = BIGNUMERIC '1234567890123456789.000000000000000001'",
    ),
    ("text", r#"E'é"\\\n😀'"#, "''", "STRING", r#"@ = 'é"\\\n😀'"#),
    ("bytea", r"'\x00ff'", "''", "BYTES", "TO_HEX(@) = '00ff'"),
    ("date", "'0001-01-01'", "'9999-12-31'", "DATE", "@ = DATE '0001-01-01'"),
    ("time", "'23:59:59.999999'", "'00:00'", "TIME", "@ = TIME '23:59:59.999999'"),
    (
        "timestamp",
        "'9999-12-31 23:59:59.999999'",
        "'0001-01-01'",
        "DATETIME",
        "@ = DATETIME '9999-12-31 23:59:59.999999'",
    ),
    (
        "timestamptz",
        "'2030-05-06 01:02:03.5-03:30'",
        "'1969-01-01Z'",
        "TIMESTAMP",
        "@ = TIMESTAMP '2030-05-06 04:32:03.5+00'",
    ),
    ("uuid", "'00112233-4455-6677-8899-aabbccddeeff'", "NULL", "STRING", "@ = '00112233-4455-6677-8899-aabbccddeeff'"),
    ("interval", "'1 year 2 days'", "'0'", "STRING", "@ = '1 year 2 days'"),
    ("jsonb", r#"'{"n":9007199254740993}'"#, "'null'", "JSON", "JSON_VALUE(@, '$.n') = '9007199254740993'"),
    ("text[]", "ARRAY['b', '', 'a']", "'{}'", "STRING", "ARRAY_TO_STRING(@, '|') = 'b||a'"),
    ("uuid[]", "'{00112233-4455-6677-8899-aabbccddeeff}'", "'{}'", "STRING", "STARTS_WITH(@[OFFSET(0)], '00112233-')"),
    ("numeric[]", "'{2.5, 1}'", "'{}'", "BIGNUMERIC", "@[OFFSET(0)] = 2.5 AND @[OFFSET(1)] = 1"),
];

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn every_type_arrives_exactly_by_every_way() {
    let (source, target): (Postgres, BigQuery) = (Place::new(), Place::new());
    let list =
        |part: &dyn Fn(usize) -> String, separator| (0..COLUMNS.len()).map(part).collect::<Vec<_>>().join(separator);
    let (first, second) = (list(&|i| COLUMNS[i].1.into(), ", "), list(&|i| COLUMNS[i].2.into(), ", "));
    let nulls = list(&|i| if COLUMNS[i].0.ends_with("[]") { "'{}'" } else { "NULL" }.into(), ", ");
    source.sql(&format!(
        "CREATE TABLE few (id integer PRIMARY KEY, {})",
        list(&|i| format!("c{i} {}", COLUMNS[i].0), ", ")
    ));
    source.sql(&format!(
        "INSERT INTO few VALUES (1, {first}), (2, {second}), (3, {nulls});
         CREATE TABLE many (LIKE few INCLUDING ALL); INSERT INTO many SELECT i, {nulls} FROM generate_series(4, {MANY}) i;
         INSERT INTO many TABLE few; CREATE TABLE direct AS TABLE many; CREATE TABLE bag AS TABLE few;
         ALTER TABLE direct DROP c8, DROP c17, DROP c20"
    ));
    let project = Project::new(source.config(), &[target.config()]);
    project.sync();
    let fields = target.get("~/tables/few")["schema"]["fields"].clone();
    for (i, (_, _, _, declared, condition)) in COLUMNS.iter().enumerate() {
        assert_eq!(fields[i + 1]["type"], *declared, "c{i}");
        let condition = condition.replace('@', &format!("c{i}"));
        assert_eq!(target.query(&format!("SELECT id FROM few WHERE id = 1 AND {condition}")), ["1"], "{condition}");
    }
    assert_eq!(target.query("SELECT id FROM few WHERE c17 IS NULL"), ["3"]);
    assert_eq!(target.query("SELECT * FROM many WHERE id < 4"), target.table("few"));
    assert_eq!(
        target.query("SELECT * FROM direct WHERE id < 4"),
        target.query("SELECT * EXCEPT (c8, c17, c20) FROM few")
    );

    source.sql(
        "UPDATE few SET id = 5 - id WHERE id = 1; UPDATE bag SET id = 4 WHERE id = 1; DELETE FROM bag WHERE id = 2",
    );
    assert!(!project.sync().text.contains("reload"));
    assert_eq!(target.table("bag"), target.query("SELECT * FROM few WHERE id <> 2"));
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn a_value_that_bigquery_would_change_is_refused_by_name() {
    for (declared, value, shown, clamped) in [
        ("numeric", "1e45", "1000000000", "~"),
        ("numeric(6,1)", "'NaN'", "NaN", "~"),
        ("date", "'12000-01-01'", "12000-01-01", "9999-12-31"),
        ("timestamp", "'-infinity'", "-infinity", "0001-01-01T00:00:00"),
        ("json", "'[0.12345678901234567890]'", "0.12345678901234567890", "~"),
        ("integer[]", "'{1,NULL,2}'", "[1,null,2]", "[1,2]"),
        ("integer[]", "NULL", "a list that is NULL", "[]"),
    ] {
        let (source, target): (Postgres, BigQuery) = (Place::new(), Place::new());
        source
            .sql(&format!("CREATE TABLE t (id integer PRIMARY KEY, v {declared}); INSERT INTO t VALUES (7, {value})"));
        let mut project = Project::new(source.config(), &[target.config()]);
        project
            .run(&[])
            .exits(1)
            .says("key (id=7): column v: this target cannot hold")
            .says(shown)
            .says("out_of_range");
        assert!(target.table_names().is_empty());
        project.job["defaults"] = json!({ "out_of_range": "clamp" });
        assert_eq!(delivery(&project.sync())["out_of_range"], 1);
        assert_eq!(target.table("t"), [format!("7|{clamped}")]);
    }
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn keys_that_become_equal_stay_separate_rows() {
    let (source, target): (Postgres, BigQuery) = (Place::new(), Place::new());
    source.sql(
        "CREATE TABLE t (k numeric, v text); INSERT INTO t VALUES (1.0, 'a'), (1.00, 'b'), (1.000, 'b'), ('NaN', 'c')",
    );
    let mut project = Project::new(source.config(), &[target.config()]);
    project.job["defaults"] = json!({ "key": ["k"], "out_of_range": "null" });
    project.sync();
    source.sql("UPDATE t SET v = 'new' WHERE k::text IN ('1.00', 'NaN')");
    assert_eq!(project.sync().actions(), ["merge"]);
    assert_eq!(target.table("t"), ["1|a", "1|b", "1|new", "~|new"]);
}
