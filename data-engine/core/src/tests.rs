use std::path::Path;

use dice_job_spec::Template;

use crate::*;

fn batch(logical: &str, texts: &[&str]) -> Result<(Schema, RecordBatch)> {
    let columns = vec![Column::new("id", LogicalType::Int32), Column::new("v", logical.parse().unwrap())];
    let schema = Schema { columns, key: vec![0] };
    let mut builder = BatchBuilder::new(&schema);
    for (i, text) in texts.iter().enumerate() {
        builder.columns[0].push_text(&i.to_string()).unwrap();
        builder.columns[1].push_text(text).unwrap_or_else(|unfit| builder.refuse(1, unfit));
        builder.end_row(text.len());
    }
    let batch = builder.finish()?.unwrap();
    Ok((schema, batch))
}

fn shown((schema, batch): &(Schema, RecordBatch)) -> Vec<String> {
    (0..batch.num_rows()).map(|row| schema.cells(batch)[1].get(row).to_string()).collect()
}

#[test]
fn text_is_read_exactly() {
    for (logical, text, canonical) in [
        ("int64", "-9223372036854775808", "-9223372036854775808"),
        ("int32", "12.00", "12"),
        ("int32", "1e3", "1000"),
        ("decimal(6,3)", "-.5", "-0.500"),
        ("decimal(6,3)", "1500e-6", ""),
        ("decimal(6,3)", "1000e-6", "0.001"),
        ("decimal(6,3)", "1000", ""),
        ("decimal(6,1)", "NaN", "NaN"),
        ("decimal(38,0)", &"9".repeat(38), &"9".repeat(38)),
        ("int16", "32768", ""),
        ("int64", "1.9", ""),
        ("int64", " 1", ""),
        ("int64", "", ""),
        ("float32", "1e39", ""),
        ("float64", "1e-400", ""),
        ("float64", "-inf", "-Infinity"),
        ("bool", "T", "true"),
        ("bool", "2", ""),
        ("date", "2030-02-30", ""),
        ("date", "03-04-25", ""),
        ("date", "0001-01-01 00:00:00", "0001-01-01"),
        ("date", "2030-01-01 00:00:01", ""),
        ("date", "-infinity", "-infinity"),
        ("time", "24:00:00", "24:00:00"),
        ("time", "23:59:60", ""),
        ("timestamp", "9999-12-31T23:59:59.9999990", "9999-12-31 23:59:59.999999"),
        ("timestamp", "2030-01-01 00:00:00.0000001", ""),
        ("timestamp", "2030-01-01 00:00:00+01", ""),
        ("timestamptz", "2030-05-06 01:02:03 -03:30", "2030-05-06 04:32:03+00:00"),
        ("json", "{\"n\": 9007199254740993}", "{\"n\": 9007199254740993}"),
        ("json", "{", ""),
        ("numeric", "1e45", "1e45"),
        ("numeric", "1,5", ""),
        ("uuid", "00112233-4455-6677-8899-AABBCCDDEEFF", "00112233-4455-6677-8899-aabbccddeeff"),
    ] {
        match batch(logical, &[text]) {
            Ok(built) => assert_eq!(shown(&built), [canonical], "{logical} {text}"),
            Err(error) => {
                assert_eq!(canonical, "", "{logical} {text}: {error}");
                assert!(error.to_string().starts_with("key (id=0): column v: "), "{error}");
            }
        }
    }
}

#[test]
fn canonical_text_reads_back_as_the_same_value() {
    let mut random = fastrand::Rng::with_seed(1);
    let year_1_to_9999 = -62_135_596_800_000_000..253_402_300_800_000_000;
    for _ in 0..2000 {
        let scale = random.u8(0..=38);
        let mantissa = random.i128(1 - 10_i128.pow(38)..10_i128.pow(38)) / 10_i128.pow(random.u32(0..38));
        for (logical, value) in [
            (format!("decimal(38,{scale})"), Value::Decimal { mantissa, scale }),
            ("float64".into(), Value::Float64(f64::from_bits(random.u64(..)))),
            ("float32".into(), Value::Float32(f32::from_bits(random.u32(..)))),
            ("date".into(), Value::Date(random.i32(-719_162..=2_932_896))),
            ("time".into(), Value::Time(random.i64(0..special::MICROS_PER_DAY))),
            ("timestamptz".into(), Value::TimestampTz(random.i64(year_1_to_9999.clone()))),
            ("bytes".into(), Value::Bytes(&random.u64(..).to_le_bytes())),
        ] {
            let text = value.to_string();
            assert_eq!(shown(&batch(&logical, &[&text]).unwrap()), [text]);
        }
    }
}

#[test]
fn dates_beyond_the_common_era_are_spelled_out() {
    assert_eq!(Value::Date(-719_163).to_string(), "0001-12-31 BC");
    assert_eq!(Value::Date(2_145_042_905).to_string(), "5874897-12-31");
}

#[test]
fn special_values_follow_the_policy() {
    let (schema, rows) = batch("date", &["2030-01-01", "infinity", "-infinity"]).unwrap();
    let admit =
        |policy| special::admit(&schema, rows.clone(), policy).map(|(rows, n)| (shown(&(schema.clone(), rows)), n));
    assert!(special::any(&schema, &rows) && !special::any(&schema, &rows.slice(0, 1)));
    assert_eq!(admit(OutOfRange::Null).unwrap(), (["2030-01-01", "NULL", "NULL"].map(String::from).into(), 2));
    assert_eq!(admit(OutOfRange::Clamp).unwrap().0, ["2030-01-01", "9999-12-31", "0001-01-01"]);
    let refusal = admit(OutOfRange::Fail).unwrap_err().to_string();
    assert!(refusal.starts_with("key (id=1): column v: this target cannot hold infinity; set \"out_of_range\""));
}

#[test]
fn a_secret_in_a_login_is_escaped_and_never_shown() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("pw"), "p@ss/w%rd\n").unwrap();
    let resolved = |text: &str| resolve(&Template::new(text), folder.path()).unwrap();
    assert_eq!(resolved("postgres://ann:${file:pw}@db/x").expose(), "postgres://ann:p%40ss%2Fw%25rd@db/x");
    assert_eq!(resolved("${file:pw}").expose(), "p@ss/w%rd");
    assert!(!format!("{:?}", resolved("${file:pw}")).contains("p@ss"));
    assert!(
        resolve(&Template::new("${env:DICE_NEVER_SET}"), Path::new("")).unwrap_err().message.contains("DICE_NEVER_SET")
    );
}
