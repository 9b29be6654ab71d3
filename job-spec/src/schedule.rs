//! When a job is due.

use std::fmt;

use chrono::{DateTime, SubsecRound, TimeDelta, Utc};
use chrono_tz::{TZ_VARIANTS, Tz};
use croner::parser::{CronParser, FixedTimeRule, Seconds, Year};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Span, nearest};

/// When a server runs the job. Give one of `cron`, `every` and `after`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Schedule {
    /// Minute, hour, day of the month, month and day of the week, as in a Unix crontab.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cron: Option<String>,
    /// The zone in which `cron` is read, such as `America/Chicago`. Default: `UTC`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timezone: Option<String>,
    /// The time between runs, counted from when the schedule was applied or resumed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub every: Option<Span>,
    /// Names of jobs. This job runs each time that all of them have succeeded anew.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<String>,
}

impl Schedule {
    /// The first due time after `time`, which is the last due time or the moment the schedule began.
    pub fn next_after(&self, time: DateTime<Utc>) -> Option<DateTime<Utc>> {
        match self.every {
            Some(every) => Some(time + every.duration()),
            None => self.calendar()?.next_after(time),
        }
    }

    /// The last due time up to `now`, given an earlier one.
    pub fn latest(&self, due: DateTime<Utc>, now: DateTime<Utc>) -> DateTime<Utc> {
        match self.every.map(|every| every.duration().as_secs() as i64) {
            Some(every) => due + TimeDelta::seconds((now - due).num_seconds().max(0) / every * every),
            None => self.calendar().and_then(|calendar| calendar.latest(now)).map_or(due, |latest| latest.max(due)),
        }
    }

    fn calendar(&self) -> Option<Calendar> {
        Calendar::new(self.cron.as_ref()?, time_zone(self.timezone.as_deref()).ok()?).ok()
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.cron, self.every) {
            (Some(cron), _) => write!(f, "{cron} {}", self.timezone.as_deref().unwrap_or("UTC")),
            (None, Some(every)) => write!(f, "every {every}"),
            (None, None) => write!(f, "after {}", self.after.join(", ")),
        }
    }
}

pub fn time_zone(name: Option<&str>) -> Result<Tz, String> {
    let name = name.unwrap_or("UTC");
    name.parse().map_err(|_| match nearest(name, TZ_VARIANTS.iter().map(|zone| zone.name())) {
        Some(known) => format!("unknown time zone `{name}`; did you mean `{known}`?"),
        None => "expected a time zone such as `America/Chicago`".to_owned(),
    })
}

/// The times that a cron expression names in a zone.
#[derive(Debug, Clone)]
pub struct Calendar {
    cron: croner::Cron,
    zone: Tz,
}

impl Calendar {
    const MAX_BYTES: usize = 500;

    pub fn new(expression: &str, zone: Tz) -> Result<Self, String> {
        let is_nickname = expression.trim_start().starts_with('@');
        if expression.len() > Self::MAX_BYTES || !is_nickname && expression.split_whitespace().count() != 5 {
            return Err("expected five fields: minute, hour, day of the month, month and day of the week".into());
        }
        let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).sloppy_ranges(true);
        // Unix cron takes either day field as enough, unless one starts with `*`, as `*/2` does.
        let needs_both_days = expression.split_whitespace().skip(2).step_by(2).any(|field| field.starts_with('*'));
        let parser = parser.dom_and_dow(needs_both_days);
        // As in Unix cron, a list of hours is a list of wall times, each of which fires once at a clock change.
        let parsed = parser.fixed_time_rule(FixedTimeRule::NoWildcard).build().parse(expression);
        Ok(Self { cron: parsed.map_err(|error| format!("not a cron expression: {error}"))?, zone })
    }

    /// The same, refusing an expression such as the 30th of February.
    pub fn checked(expression: &str, zone: Tz) -> Result<Self, String> {
        let calendar = Self::new(expression, zone)?;
        calendar.next_after(DateTime::UNIX_EPOCH).map(|_| calendar).ok_or_else(|| "there is no such day".into())
    }

    pub fn next_after(&self, time: DateTime<Utc>) -> Option<DateTime<Utc>> {
        self.cron.find_next_occurrence(&self.local(time), false).ok().map(|next| next.to_utc())
    }

    /// The last of the times that is not after `time`.
    pub fn latest(&self, time: DateTime<Utc>) -> Option<DateTime<Utc>> {
        self.cron.find_previous_occurrence(&self.local(time), true).ok().map(|latest| latest.to_utc())
    }

    fn local(&self, time: DateTime<Utc>) -> DateTime<Tz> {
        time.trunc_subsecs(0).with_timezone(&self.zone)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cron(expression: &str, zone: &str) -> Schedule {
        Schedule { cron: Some(expression.into()), timezone: Some(zone.into()), ..Default::default() }
    }

    /// The next due times, in the schedule's zone.
    fn times(schedule: &Schedule, from: &str, count: usize) -> Vec<String> {
        let zone = time_zone(schedule.timezone.as_deref()).unwrap();
        let all = std::iter::successors(Some(from.parse().unwrap()), |time| schedule.next_after(*time));
        all.skip(1).take(count).map(|time| time.with_timezone(&zone).format("%a %d %H:%M%:::z").to_string()).collect()
    }

    #[test]
    fn days_mean_what_they_do_in_a_crontab() {
        let next = |expression| times(&cron(expression, "UTC"), "2027-08-01T00:00:00.5Z", 3);
        assert_eq!(next("0 6 * * 1"), ["Mon 02 06:00+00", "Mon 09 06:00+00", "Mon 16 06:00+00"]);
        assert_eq!(next("0 6 * * 0"), next("0 6 * * 7"));
        assert_eq!(next("0 6 * * 0")[0], "Sun 01 06:00+00");
        assert_eq!(next("0 6 3 * FRI"), ["Tue 03 06:00+00", "Fri 06 06:00+00", "Fri 13 06:00+00"]);
        assert_eq!(next("0 6 */2 * 1"), ["Mon 09 06:00+00", "Mon 23 06:00+00", "Mon 13 06:00+00"]);
        assert_eq!(next("@daily"), next("0 0 * * *"));
    }

    #[test]
    fn each_wall_time_fires_once_at_a_clock_change() {
        let spring = |expression| times(&cron(expression, "Europe/Berlin"), "2027-03-27T12:00:00Z", 3);
        let autumn = |expression| times(&cron(expression, "Europe/Berlin"), "2027-10-30T23:45:00Z", 3);
        assert_eq!(spring("30 2 * * *"), ["Sun 28 03:00+02", "Mon 29 02:30+02", "Tue 30 02:30+02"]);
        assert_eq!(spring("0 1,4 * * *"), ["Sun 28 01:00+01", "Sun 28 04:00+02", "Mon 29 01:00+02"]);
        assert_eq!(autumn("30 2 * * *"), ["Sun 31 02:30+02", "Mon 01 02:30+01", "Tue 02 02:30+01"]);
        assert_eq!(autumn("30 2,14 * * *"), ["Sun 31 02:30+02", "Sun 31 14:30+01", "Mon 01 02:30+01"]);
        assert_eq!(autumn("0 * * * *"), ["Sun 31 02:00+02", "Sun 31 02:00+01", "Sun 31 03:00+01"]);
    }

    #[test]
    fn catching_up_from_any_moment_finds_a_time_of_the_same_series() {
        for expression in ["30 2 * * *", "0 1,4 * * *", "30 2,14 * * *", "*/20 * * * *", "*/30 2 * * *"] {
            for start in ["2027-03-27T00:00:00Z", "2027-10-30T00:00:00Z"] {
                let schedule = cron(expression, "Europe/Berlin");
                let first = schedule.next_after(start.parse().unwrap());
                let series: Vec<_> =
                    std::iter::successors(first, |time| schedule.next_after(*time)).take(200).collect();
                for now in (0..400).map(|step| series[0] + TimeDelta::milliseconds(step * 421_001)) {
                    let at = series.partition_point(|time| *time <= now);
                    assert_eq!(schedule.latest(series[0], now), series[at - 1], "{expression} at {now}");
                    assert_eq!(schedule.next_after(now), Some(series[at]), "{expression} at {now}");
                }
            }
        }
    }

    #[test]
    fn an_interval_keeps_its_beat_through_downtime() {
        let schedule = Schedule { every: "90s".parse().ok(), ..Default::default() };
        let at = |seconds| DateTime::from_timestamp(seconds, 0).unwrap();
        assert_eq!(schedule.latest(at(10), at(99)), at(10));
        assert_eq!(schedule.latest(at(10), at(999)), at(910));
        assert_eq!(schedule.next_after(at(910)), Some(at(1000)));
    }
}
