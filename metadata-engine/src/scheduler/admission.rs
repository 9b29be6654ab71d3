//! Decides, without I/O, which queued runs start and why the others wait.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use crate::Limits;
use crate::lifecycle::{moment, retry_reason};
use crate::policy::ConnectionsByName;
use crate::records::{RunRecord, Time};

#[derive(Debug, PartialEq)]
pub enum Decision {
    /// With this many connections for each of its needs.
    Start(Vec<u8>),
    Wait(String),
}

struct Pool {
    budget: u32,
    free: u32,
    blackout_until: Option<Time>,
    /// The needs of the runs still to be decided.
    wanted_by: u32,
    /// Whether a run has been turned away for lack of this connection.
    is_awaited: bool,
}

struct Capacity<'a> {
    limits: &'a Limits,
    now: Time,
    running: usize,
    jobs: HashSet<&'a str>,
    teams: HashMap<&'a str, usize>,
    /// A connection that has been removed has none. Its runs start, and fail with the reason.
    pools: HashMap<&'a str, Pool>,
}

/// One decision for each of `queue`, which is served in order.
pub fn decide(
    queue: &[&RunRecord],
    running: &[&RunRecord],
    connections: &ConnectionsByName,
    limits: &Limits,
    now: Time,
) -> Vec<Decision> {
    let wanted = queue.iter().flat_map(|run| &run.demands.needs).counts_by(|need| need.connection.as_str());
    let pools = connections.iter().map(|(name, connection)| {
        let (budget, blackout_until) = (connection.budget, connection.blackout_until(now));
        let wanted_by = wanted.get(name.as_str()).map_or(0, |count| *count as u32);
        (name.as_str(), Pool { budget, free: budget, blackout_until, wanted_by, is_awaited: false })
    });
    let mut capacity =
        Capacity { limits, now, running: 0, jobs: HashSet::new(), teams: HashMap::new(), pools: pools.collect() };
    for run in running {
        capacity.occupy(run);
        capacity.take(run, run.attempt.iter().flat_map(|attempt| attempt.grants.clone()));
    }
    queue.iter().map(|run| capacity.decide(run)).collect()
}

impl<'a> Capacity<'a> {
    fn occupy(&mut self, run: &'a RunRecord) {
        self.running += 1;
        self.jobs.insert(&run.job);
        run.team.iter().for_each(|team| *self.teams.entry(team).or_default() += 1);
    }

    fn take(&mut self, run: &RunRecord, counts: impl IntoIterator<Item = u8>) {
        for (need, count) in run.demands.needs.iter().zip(counts) {
            if let Some(pool) = self.pools.get_mut(need.connection.as_str()) {
                pool.free = pool.free.saturating_sub(count.into());
            }
        }
    }

    fn decide(&mut self, run: &'a RunRecord) -> Decision {
        let decision = match self.obstacle(run) {
            Some(reason) => Decision::Wait(reason),
            None => Decision::Start(self.grant(run)),
        };
        for need in &run.demands.needs {
            self.pools.get_mut(need.connection.as_str()).into_iter().for_each(|pool| pool.wanted_by -= 1);
        }
        decision
    }

    /// A reason holds no count of the moment, so that it is seldom written again.
    fn obstacle(&mut self, run: &RunRecord) -> Option<String> {
        if let Some(at) = run.retry_at.filter(|at| *at > self.now) {
            return Some(retry_reason(run.attempts, at));
        }
        if self.jobs.contains(run.job.as_str()) {
            return Some("an earlier run of this job is still running".to_owned());
        }
        let names = || run.demands.needs.iter().map(|need| need.connection.as_str());
        let uses = |name: &str| names().filter(|other| *other == name).count() as u32;
        for (name, pool) in names().filter_map(|name| Some((name, self.pools.get(name)?))) {
            if let Some(end) = pool.blackout_until {
                return Some(format!("connection {name} is in a blackout until {}", moment(end)));
            }
        }
        if let Some(team) = &run.team
            && let Some(limit) = self.limits.teams.get(team).copied().or(self.limits.per_team)
            && self.teams.get(team.as_str()).copied().unwrap_or(0) >= limit
        {
            return Some(format!("team {team} is at its limit of {limit} running"));
        }
        // One that could never fit starts, and fails with the reason before it connects.
        let is_short = |name: &&str| {
            self.pools.get(name).is_some_and(|pool| (pool.free.saturating_add(1)..=pool.budget).contains(&uses(name)))
        };
        if let Some(name) = names().find(is_short) {
            let pool = self.pools.get_mut(name)?;
            let reason = format!("connection {name}'s budget of {} is in use", pool.budget);
            // The first in line keeps its place at its other connections, or runs that need just one would starve it.
            if !std::mem::replace(&mut pool.is_awaited, true) {
                self.take(run, std::iter::repeat(1));
            }
            return Some(reason);
        }
        (self.running >= self.limits.overall)
            .then(|| format!("the server is at its limit of {} running", self.limits.overall))
    }

    /// One connection for each need, and of the spare ones a share that leaves room for the runs behind it.
    fn grant(&mut self, run: &'a RunRecord) -> Vec<u8> {
        let slots = (self.limits.overall - self.running) as u32;
        self.occupy(run);
        self.take(run, std::iter::repeat(1));
        let grants = run.demands.needs.iter().map(|need| {
            let Some(pool) = self.pools.get_mut(need.connection.as_str()) else { return 1 };
            let share = (pool.free + 1) / pool.wanted_by.clamp(1, slots);
            let grant = share.clamp(1, need.wanted.into());
            pool.free -= grant - 1;
            grant as u8
        });
        grants.collect()
    }
}

#[cfg(test)]
mod tests {
    use dice_job_spec::Connection;
    use dice_proto::Blackout;

    use super::*;
    use crate::records::{ConnectionRecord, JobRecord, Need, Trigger};

    fn run(job: &str, team: &str, connections: &[&str]) -> RunRecord {
        let config = format!(
            r#"{{"name": "{job}", "team": "{team}", "source": {{"type": "sqlite", "url": "a"}}, "targets": [{{"type": "files", "url": "b"}}]}}"#
        );
        let mut run = RunRecord::new(
            &JobRecord::new(&crate::policy::parse_job(&config).unwrap()),
            Trigger::Manual,
            "",
            at("12:00"),
        );
        run.demands.needs = connections.iter().map(|name| Need { connection: name.to_string(), wanted: 4 }).collect();
        run
    }

    fn started(mut run: RunRecord, grants: Vec<u8>) -> RunRecord {
        crate::lifecycle::start(&mut run, String::new(), grants, Default::default());
        run
    }

    fn at(time: &str) -> Time {
        format!("2030-01-01T{time}:00Z").parse().unwrap()
    }

    fn connections(budgets: &[(&str, u32)]) -> ConnectionsByName {
        let connection = |(name, budget): &(&str, u32)| ConnectionRecord {
            name: name.to_string(),
            config: Connection::parse(r#"{"type": "sqlite", "url": "/a"}"#).unwrap(),
            folder: None,
            teams: Vec::new(),
            sql_teams: Vec::new(),
            writable: false,
            budget: *budget,
            blackouts: Vec::new(),
            updated_at: at("00:00"),
        };
        budgets.iter().map(|entry| (entry.0.to_owned(), connection(entry))).collect()
    }

    fn limits(overall: usize) -> Limits {
        Limits { overall, per_team: None, teams: [("small".to_owned(), 1)].into() }
    }

    fn decisions(
        queue: &[RunRecord],
        running: &[RunRecord],
        connections: &ConnectionsByName,
        overall: usize,
    ) -> Vec<Decision> {
        decide(&queue.iter().collect_vec(), &running.iter().collect_vec(), connections, &limits(overall), at("12:00"))
    }

    fn wait(reason: &str) -> Decision {
        Decision::Wait(reason.to_owned())
    }

    #[test]
    fn each_limit_gives_its_reason_and_holds_up_nobody_else() {
        let queue = [
            run("a", "small", &[]),
            run("a", "small", &[]),
            run("b", "small", &[]),
            run("c", "x", &[]),
            run("d", "x", &[]),
        ];
        let expected = [
            Decision::Start(vec![]),
            wait("an earlier run of this job is still running"),
            wait("team small is at its limit of 1 running"),
            Decision::Start(vec![]),
            wait("the server is at its limit of 2 running"),
        ];
        assert_eq!(decisions(&queue, &[], &connections(&[]), 2), expected);
    }

    #[test]
    fn a_lone_run_gets_what_it_wants_and_a_crowd_shares() {
        let erp = connections(&[("erp", 4)]);
        let queue = ["a", "b", "c", "d", "e"].map(|job| run(job, "x", &["erp"]));
        assert_eq!(decisions(&queue[..1], &[], &erp, 9), [Decision::Start(vec![4])]);
        assert_eq!(decisions(&queue[..2], &[], &erp, 9), [Decision::Start(vec![2]), Decision::Start(vec![2])]);
        assert_eq!(
            decisions(&queue, &[], &erp, 9)[3..],
            [Decision::Start(vec![1]), wait("connection erp's budget of 4 is in use")]
        );
    }

    #[test]
    fn a_run_that_needs_two_connections_is_not_starved() {
        let both = connections(&[("a", 1), ("b", 1)]);
        let queue = [run("both", "x", &["a", "b"]), run("later", "x", &["b"])];
        let found = decisions(&queue, &[started(run("first", "x", &["a"]), vec![1])], &both, 9);
        assert_eq!(found[1], wait("connection b's budget of 1 is in use"));
    }

    #[test]
    fn a_blackout_covers_its_window_in_its_zone() {
        let mut erp = connections(&[("erp", 4)]);
        let mut with = |cron: &str| {
            let blackout =
                Blackout { cron: cron.into(), duration: "2h".into(), timezone: Some("America/Chicago".into()) };
            erp.get_mut("erp").unwrap().blackouts = vec![blackout];
            decisions(&[run("a", "x", &["erp"])], &[], &erp, 1).remove(0)
        };
        assert_eq!(with("0 6 * * *"), wait("connection erp is in a blackout until 2030-01-01T14:00:00Z"));
        assert_eq!(with("0 4 * * *"), Decision::Start(vec![4]));
        assert_eq!(with("1 6 * * *"), Decision::Start(vec![4]));
    }

    #[test]
    fn no_budget_is_ever_exceeded_and_every_run_gets_its_turn() {
        for seed in 0..30 {
            let mut random = fastrand::Rng::with_seed(seed);
            let all = connections(&[("a", random.u32(3..9)), ("b", random.u32(3..9)), ("c", 3)]);
            let mut any = |i: usize| {
                let needs = (0..random.usize(..4)).map(|_| ["a", "b", "c"][random.usize(..3)]).collect_vec();
                run(&format!("j{}", i % 25), ["small", "x"][random.usize(..2)], &needs)
            };
            let (mut queue, mut running) = ((0..40).map(&mut any).collect_vec(), Vec::new());
            while !queue.is_empty() {
                let found = decisions(&queue, &running, &all, 5);
                for (run, decision) in std::mem::take(&mut queue).into_iter().zip(found) {
                    match decision {
                        Decision::Start(grants) => running.push(started(run, grants)),
                        Decision::Wait(_) => queue.push(run),
                    }
                }
                assert!(
                    (1..=5).contains(&running.len()) && running.iter().map(|run| &run.job).all_unique(),
                    "seed {seed}"
                );
                for (name, connection) in &all {
                    let held = running
                        .iter()
                        .flat_map(|run| run.demands.needs.iter().zip(&run.attempt.as_ref().unwrap().grants));
                    let held: u8 = held.filter(|(need, _)| need.connection == *name).map(|(_, grant)| grant).sum();
                    assert!(u32::from(held) <= connection.budget, "seed {seed}");
                }
                running.swap_remove(random.usize(..running.len()));
            }
        }
    }
}
