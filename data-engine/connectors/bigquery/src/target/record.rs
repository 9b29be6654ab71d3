//! A table's position, kept in its own labels: it goes when the table goes, no other table's deliveries touch
//! it, and the table's etag gives compare-and-swap.

use std::collections::{BTreeMap, HashMap};

use dice_core::{Error, ErrorKind, Marker, Result, Segment, WriteMode, fingerprint};
use google_cloud_bigquery_v2::model::TableFieldSchema as Field;
use itertools::Itertools;
use uuid::Uuid;

use crate::types::declaration;

pub const PREFIX: &str = "dice-";
const FORMAT_LABEL: &str = "dice-format";
const NEXT: &str = "dice-next-";
const MAX_VALUE_CHARS: usize = 63;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Record {
    /// `None` until the first delivery is known to have arrived.
    pub current: Option<Position>,
    pub intent: Option<Intent>,
}

/// The one job that may change the table now, and where the table is if that job succeeds.
#[derive(Debug, Clone, PartialEq)]
pub struct Intent {
    pub project: String,
    pub job_id: String,
    pub next: Position,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Position {
    /// Its `table` is not kept, since a name can be longer than all labels together.
    pub marker: Marker,
    pub columns: Columns,
}

/// The table's columns when it was written. Later ones come after these.
#[derive(Debug, Clone, PartialEq)]
pub struct Columns {
    count: usize,
    digest: String,
    /// The positions of those that dice did not make.
    theirs: Vec<usize>,
}

impl Columns {
    pub fn new(fields: &[Field], is_own: impl Fn(&Field) -> bool) -> Self {
        let theirs = fields.iter().positions(|field| !is_own(field)).collect();
        Self { count: fields.len(), digest: Self::digest(fields), theirs }
    }

    fn digest(fields: &[Field]) -> String {
        fingerprint(&fields.iter().map(|field| (&field.name, declaration(field))).collect_vec())
    }

    /// The columns that dice made. `None` if someone has dropped, renamed or retyped any column since.
    pub fn own<'a>(&self, fields: &'a [Field]) -> Option<Vec<&'a Field>> {
        let known = fields.get(..self.count).filter(|known| Self::digest(known) == self.digest)?;
        Some(known.iter().enumerate().filter(|(i, _)| !self.theirs.contains(i)).map(|(_, field)| field).collect())
    }
}

impl Record {
    /// `None` for a table that dice has never touched.
    pub fn read(labels: &HashMap<String, String>) -> Result<Option<Self>> {
        let Some(format) = labels.get(FORMAT_LABEL) else { return Ok(None) };
        if format.parse().is_ok_and(|format: u32| format > Marker::FORMAT) {
            return Err(Error::new(ErrorKind::Refused, "a newer dice wrote this table").remedy("upgrade dice"));
        }
        let unreadable = || {
            Error::new(ErrorKind::Damaged, "the table's dice- labels are unreadable")
                .remedy("remove the table from the target, and it is loaded again")
        };
        let intent = || {
            let [project, job_id] = ["project", "run"].map(|name| get(labels, &format!("{NEXT}{name}")));
            Some(Intent { project: project?, job_id: job_id?, next: Position::read(labels, NEXT)? })
        };
        let has = |prefix: &str| labels.contains_key(&format!("{prefix}commit"));
        Ok(Some(Self {
            current: has(PREFIX).then(|| Position::read(labels, PREFIX).ok_or_else(unreadable)).transpose()?,
            intent: has(NEXT).then(|| intent().ok_or_else(unreadable)).transpose()?,
        }))
    }

    pub fn labels(&self) -> BTreeMap<String, String> {
        let mut labels = BTreeMap::from([(FORMAT_LABEL.to_owned(), Marker::FORMAT.to_string())]);
        if let Some(current) = &self.current {
            current.write(&mut labels, PREFIX);
        }
        if let Some(Intent { project, job_id, next }) = &self.intent {
            put(&mut labels, &format!("{NEXT}project"), project);
            put(&mut labels, &format!("{NEXT}run"), job_id);
            next.write(&mut labels, NEXT);
        }
        labels
    }
}

impl Position {
    const NAMES: [&str; 8] = ["job", "source", "layer", "commit", "id", "shape", "columns", "write"];

    fn write(&self, labels: &mut BTreeMap<String, String>, prefix: &str) {
        let Self { marker, columns } = self;
        let values = [
            marker.job.clone(),
            marker.source.clone(),
            marker.layer.to_string(),
            format!("{}-{}-{}", marker.commit, marker.generation, marker.rows),
            marker.commit_id.to_string(),
            marker.shape.clone(),
            format!("{}-{}", columns.digest, [columns.count].iter().chain(&columns.theirs).join("-")),
            match &marker.withheld {
                None => marker.write.to_string(),
                Some((rows, Segment { path, bytes, checksum })) => {
                    format!("{}-{rows}-{bytes}-{checksum}-{path}", marker.write)
                }
            },
        ];
        Self::NAMES.iter().zip(values).for_each(|(name, value)| put(labels, &format!("{prefix}{name}"), &value));
    }

    fn read(labels: &HashMap<String, String>, prefix: &str) -> Option<Self> {
        fn numbers<T: std::str::FromStr>(text: &str) -> Option<Vec<T>> {
            text.split('-').map(|number| number.parse().ok()).collect()
        }
        let [job, source, layer, commit, id, shape, columns, write] =
            Self::NAMES.map(|name| get(labels, &format!("{prefix}{name}")));
        let [commit, generation, rows] = numbers(&commit?)?.try_into().ok()?;
        let (digest, positions) = columns.as_ref()?.split_once('-')?;
        let positions = numbers(positions)?;
        let (write, withheld): (WriteMode, _) = match write.as_ref()?.splitn(5, '-').collect_vec()[..] {
            [mode] => (serde_json::from_value(mode.into()).ok()?, None),
            [mode, rows, bytes, checksum, path] => {
                let segment =
                    Segment { path: path.to_owned(), bytes: bytes.parse().ok()?, checksum: checksum.to_owned() };
                (serde_json::from_value(mode.into()).ok()?, Some((rows.parse().ok()?, segment)))
            }
            _ => return None,
        };
        Some(Self {
            marker: Marker {
                format: Marker::FORMAT,
                job: job?,
                table: String::new(),
                source: source?,
                layer: Uuid::try_parse(&layer?).ok()?,
                generation,
                commit,
                commit_id: Uuid::try_parse(&id?).ok()?,
                shape: shape?,
                rows,
                write,
                withheld,
            },
            columns: Columns { count: positions[0], digest: digest.to_owned(), theirs: positions[1..].to_vec() },
        })
    }
}

/// `key`, `key-2`, `key-3` and so on, over which a long value is spread.
fn keys(key: &str) -> impl Iterator<Item = String> {
    (1..).map(move |n| if n == 1 { key.to_owned() } else { format!("{key}-{n}") })
}

/// A byte that a label cannot hold is written as `_` and its hex digits.
fn put(labels: &mut BTreeMap<String, String>, key: &str, text: &str) {
    let escape = |byte: u8| match byte {
        b'a'..=b'z' | b'0'..=b'9' | b'-' => char::from(byte).to_string(),
        _ => format!("_{byte:02x}"),
    };
    let escaped: String = text.bytes().map(escape).collect();
    labels.extend(keys(key).zip(escaped.chars().chunks(MAX_VALUE_CHARS).into_iter().map(String::from_iter)));
}

fn get(labels: &HashMap<String, String>, key: &str) -> Option<String> {
    let escaped: String = keys(key).map_while(|key| labels.get(&key).map(String::as_str)).collect();
    let text = percent_encoding::percent_decode_str(&escaped.replace('_', "%")).decode_utf8().ok()?.into_owned();
    (!text.is_empty()).then_some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_record_survives_as_labels_that_bigquery_takes() {
        for seed in 0..200 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let name = |random: &mut fastrand::Rng| -> String {
                (0..random.usize(1..=100))
                    .map(|_| random.choice(['a', 'Z', '_', '.', '-', '7', ':']).unwrap())
                    .collect()
            };
            let position = |random: &mut fastrand::Rng| Position {
                marker: Marker {
                    format: Marker::FORMAT,
                    job: name(random),
                    table: String::new(),
                    source: fingerprint(&seed),
                    layer: Uuid::from_u128(random.u128(..)),
                    generation: random.u64(..),
                    commit: random.u64(..),
                    commit_id: Uuid::from_u128(random.u128(..)),
                    shape: fingerprint(&seed),
                    rows: random.u64(..),
                    write: random.choice([WriteMode::Mirror, WriteMode::SoftDelete]).unwrap(),
                    withheld: random.bool().then(|| {
                        let path = format!("{}.withheld", Uuid::from_u128(random.u128(..)).simple());
                        (random.u64(..), Segment { path, bytes: random.u64(..), checksum: fingerprint(&seed) })
                    }),
                },
                columns: Columns { count: 9, digest: fingerprint(&seed), theirs: (0..random.usize(0..9)).collect() },
            };
            let intent = Intent { project: "acme.com:data".into(), job_id: "dice_1".into(), next: position(random) };
            let record =
                Record { current: random.bool().then(|| position(random)), intent: random.bool().then_some(intent) };
            let labels = record.labels();
            let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_".contains(c);
            assert!(labels.len() <= 32 && labels.values().all(|text| text.len() <= 63 && text.chars().all(is_allowed)));
            assert_eq!(Record::read(&labels.into_iter().collect()).unwrap(), Some(record), "seed {seed}");
        }
    }
}
