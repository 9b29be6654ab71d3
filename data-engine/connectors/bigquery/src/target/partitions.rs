//! Which partitions hold which values, and conditions that name them as literals.

use std::collections::BTreeSet;

use chrono::{Datelike, Months, NaiveDate};
use dice_core::special::{FIRST_DAY, LAST_DAY, MICROS_PER_DAY};
use dice_core::{Cells, LogicalType, Value};
use dice_job_spec::{PartitionRange, PartitionUnit};
use itertools::Itertools;

use crate::sql::literal;

/// The most that one statement or load may change.
pub const MAX_PER_JOB: usize = 4000;
pub const MAX_PER_TABLE: usize = 10_000;
/// Keeps the statement within BigQuery's million characters. Beyond it the nearest ranges are joined.
const MAX_RANGES: usize = 1000;
/// 1960-01-01 to 2159-12-31. Earlier and later days share one partition.
const PARTITIONED_DAYS: (i64, i64) = (-3653, 69_395);

/// The first and last value of a partition: an integer, or days or microseconds as the column counts them.
type Span = (i64, i64);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scheme {
    Time(PartitionUnit),
    Range(PartitionRange),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Partitioning {
    pub column: usize,
    pub logical: LogicalType,
    pub scheme: Scheme,
}

impl Partitioning {
    pub fn is_possible(&self) -> bool {
        use LogicalType::*;
        match (self.scheme, &self.logical) {
            (Scheme::Time(unit), Date) => unit != PartitionUnit::Hour,
            (Scheme::Time(_), logical) => matches!(logical, Timestamp | TimestampTz),
            (Scheme::Range(_), logical) => matches!(logical, Int16 | Int32 | Int64),
        }
    }

    fn per_day(&self) -> i64 {
        if self.logical == LogicalType::Date { 1 } else { MICROS_PER_DAY }
    }

    fn days(&self, first: i64, last: i64) -> Span {
        (first * self.per_day(), (last + 1) * self.per_day() - 1)
    }

    /// All that the column can hold.
    fn domain(&self) -> Span {
        match self.scheme {
            Scheme::Time(_) => self.days(FIRST_DAY.into(), LAST_DAY.into()),
            Scheme::Range(_) => (i64::MIN, i64::MAX),
        }
    }

    fn span(&self, value: i64) -> Span {
        let (first, last) = match self.scheme {
            Scheme::Time(_) => self.days(PARTITIONED_DAYS.0, PARTITIONED_DAYS.1),
            Scheme::Range(range) => (range.start, range.end - 1),
        };
        let steps = |origin: i64, size: i64| {
            let start = value - (i128::from(value) - i128::from(origin)).rem_euclid(size.into()) as i64;
            (start, start.saturating_add(size - 1).min(last))
        };
        let months = |count: u32| {
            let day = NaiveDate::from_epoch_days(value.div_euclid(self.per_day()) as i32).expect("a partitioned day");
            let start = day - chrono::Days::new(day.day0().into()) - Months::new(day.month0() % count);
            self.days(start.to_epoch_days().into(), i64::from((start + Months::new(count)).to_epoch_days()) - 1)
        };
        match self.scheme {
            _ if value < first => (self.domain().0, first - 1),
            _ if value > last => (last + 1, self.domain().1),
            Scheme::Range(range) => steps(range.start, range.interval),
            Scheme::Time(PartitionUnit::Hour) => steps(0, MICROS_PER_DAY / 24),
            Scheme::Time(PartitionUnit::Day) => steps(0, self.per_day()),
            Scheme::Time(PartitionUnit::Month) => months(1),
            Scheme::Time(PartitionUnit::Year) => months(12),
        }
    }

    fn literal(&self, number: i64) -> String {
        let value = match self.logical {
            LogicalType::Date => Value::Date(number as i32),
            LogicalType::Timestamp => Value::Timestamp(number),
            LogicalType::TimestampTz => Value::TimestampTz(number),
            _ => Value::Int64(number),
        };
        literal(&value).expect("these types have literals")
    }

    fn between(&self, column: &str, (first, last): Span) -> String {
        format!("{column} BETWEEN {} AND {}", self.literal(first), self.literal(last))
    }
}

/// Some partitions of a table.
#[derive(Debug, Clone)]
pub struct Partitions {
    pub of: Partitioning,
    spans: BTreeSet<Span>,
    has_null: bool,
    /// The values that are this set's to deal with, where it is one of [`Self::groups`].
    share: Span,
}

impl Partitions {
    pub fn new(of: Partitioning) -> Self {
        Self { share: of.domain(), of, spans: BTreeSet::new(), has_null: false }
    }

    /// Adds the partitions of a column's values, which must be within BigQuery's range.
    pub fn add(&mut self, cells: &Cells, rows: usize) {
        let mut last = (0, -1);
        for row in 0..rows {
            let value = match cells.get(row) {
                Value::Int16(value) => value.into(),
                Value::Int32(value) | Value::Date(value) => value.into(),
                Value::Int64(value) | Value::Timestamp(value) | Value::TimestampTz(value) => value,
                _ => {
                    self.has_null = true;
                    continue;
                }
            };
            if !(last.0..=last.1).contains(&value) {
                last = self.of.span(value);
                self.spans.insert(last);
            }
        }
    }

    pub fn count(&self) -> usize {
        self.spans.len() + usize::from(self.has_null)
    }

    /// Sets that one statement each can change. Their shares tile the column's domain, and the first has NULL.
    pub fn groups(&self) -> Vec<Self> {
        if self.count() <= MAX_PER_JOB {
            return vec![self.clone()];
        }
        let (lowest, highest) = self.of.domain();
        let spans = self.spans.iter().copied().collect_vec();
        let groups = spans.chunks(MAX_PER_JOB - 1).collect_vec();
        let group = |(i, spans): (usize, &&[Span])| Self {
            of: self.of.clone(),
            spans: spans.iter().copied().collect(),
            has_null: self.has_null && i == 0,
            share: (if i == 0 { lowest } else { spans[0].0 }, groups.get(i + 1).map_or(highest, |next| next[0].0 - 1)),
        };
        groups.iter().enumerate().map(group).collect()
    }

    /// True of every value in this set's share.
    pub fn share_condition(&self, column: &str) -> String {
        let or_null = if self.share.0 == self.of.domain().0 { format!(" OR {column} IS NULL") } else { String::new() };
        format!("({}{or_null})", self.of.between(column, self.share))
    }

    /// True of the values in these partitions, in a form by which BigQuery prunes.
    pub fn condition(&self, column: &str) -> String {
        let (single, wide): (Vec<Span>, Vec<Span>) = self.spans.iter().partition(|(first, last)| first == last);
        let listed = single.iter().map(|(value, _)| self.of.literal(*value)).join(", ");
        let terms = (!single.is_empty()).then(|| format!("{column} IN ({listed})")).into_iter();
        let terms = terms.chain(ranges(wide).into_iter().map(|range| self.of.between(column, range)));
        format!("({})", terms.chain(self.has_null.then(|| format!("{column} IS NULL"))).join(" OR "))
    }
}

/// Joins the spans that touch, and as many more as it takes to stay within [`MAX_RANGES`].
fn ranges(spans: Vec<Span>) -> Vec<Span> {
    let gap = |a: &Span, b: &Span| b.0.abs_diff(a.1);
    let gaps = spans.iter().tuple_windows().map(|(a, b)| gap(a, b));
    let joined = gaps.sorted_unstable().rev().nth(MAX_RANGES - 1).unwrap_or(1);
    spans.into_iter().coalesce(|a, b| if gap(&a, &b) <= joined { Ok((a.0, b.1)) } else { Err((a, b)) }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn partitioning(logical: LogicalType, scheme: Scheme) -> Partitioning {
        Partitioning { column: 0, logical, scheme }
    }

    #[test]
    fn spans_tile_the_domain() {
        use PartitionUnit::*;
        let range = |start, end, interval| Scheme::Range(PartitionRange { start, end, interval });
        let times =
            [LogicalType::Date, LogicalType::TimestampTz].into_iter().cartesian_product([Hour, Day, Month, Year]);
        let all = times.map(|(logical, unit)| partitioning(logical, Scheme::Time(unit))).filter(|p| p.is_possible());
        let ranges = [range(-10, 95, 10), range(i64::MIN, i64::MAX, i64::MAX / 3)];
        let mut random = fastrand::Rng::with_seed(1);
        for of in all.chain(ranges.map(|scheme| partitioning(LogicalType::Int64, scheme))) {
            let (lowest, highest) = of.domain();
            for _ in 0..2000 {
                let value = random.i64(lowest..=highest) >> random.choice([0, 6, 58]).unwrap();
                let (first, last) = of.span(value);
                assert!((first..=last).contains(&value), "{of:?}: {value}");
                assert_eq!([of.span(first), of.span(last)], [(first, last); 2], "{of:?}: {value}");
                assert!(last == highest || of.span(last + 1).0 == last + 1, "{of:?}: {value}");
            }
        }
        let months = partitioning(LogicalType::Timestamp, Scheme::Time(Month));
        assert_eq!(
            months.between("t", months.span(19_770 * MICROS_PER_DAY)),
            "t BETWEEN DATETIME '2024-02-01 00:00:00' AND DATETIME '2024-02-29 23:59:59.999999'"
        );
        let days = partitioning(LogicalType::Date, Scheme::Time(Day));
        assert_eq!(days.between("d", PARTITIONED_DAYS), "d BETWEEN DATE '1960-01-01' AND DATE '2159-12-31'");
    }

    #[test]
    fn groups_stay_within_a_job_and_miss_no_value() {
        let mut all = Partitions::new(partitioning(LogicalType::TimestampTz, Scheme::Time(PartitionUnit::Day)));
        all.spans = (0..9000).map(|n| all.of.span(n * 2 * MICROS_PER_DAY + n / 10 * MICROS_PER_DAY)).collect();
        all.has_null = true;
        let groups = all.groups();
        assert_eq!(groups.iter().map(Partitions::count).collect_vec(), [4000, 3999, 1002]);
        assert_eq!((groups[0].share.0, groups[2].share.1), all.of.domain());
        assert!(groups.iter().tuple_windows().all(|(a, b)| a.share.1 + 1 == b.share.0));
        for group in groups {
            let named = ranges(group.spans.iter().copied().collect());
            assert!(
                named.len() <= MAX_RANGES && group.share.0 <= named[0].0 && named[named.len() - 1].1 <= group.share.1
            );
            assert!(group.spans.iter().all(|span| named.iter().any(|range| range.0 <= span.0 && span.1 <= range.1)));
        }
    }
}
