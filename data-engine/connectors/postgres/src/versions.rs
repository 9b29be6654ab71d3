//! Finds a stored table's changes from its row versions, without reading any value.
//!
//! A bucket is a page, or a few. A mark is the oldest transaction that was still running at a snapshot: all that
//! older ones wrote, subtransactions included, was settled by then. So if no row on a page is from the mark's
//! transaction or a later one, its rows were all there before, and if they are as many they are the same.
//! What can change values under unchanged versions is part of the basis.

use dice_core::{MAX_BUCKETS, Result, Tracking};
use dice_sql::{Database, Described, Relation, Summariser};
use itertools::Itertools;
use tokio_postgres::types::{Kind, Type};

use crate::Postgres;
use crate::connect::Session;
use crate::types::Wire;

/// A row has only 32 bits of its transaction's number. Well within this many, they tell old from new.
const MAX_TRANSACTIONS: u64 = 1 << 30;
/// The pages of one query: 64 MiB.
const MAX_PAGES: u64 = 8192;

/// Whether the table can be trusted, its basis, and the snapshot's oldest and next transaction.
///
/// A restart, a crash or a failover may have taken the server back to where it numbers transactions again. A rewrite,
/// such as VACUUM FULL, gives a new file. Citus and TimescaleDB keep rows where pages do not reach them. Each bucket
/// is looked for in every partition, which is too slow if most are much smaller than the largest.
const BASIS: &str = "
    WITH RECURSIVE tree(oid) AS (SELECT $1::regclass::oid UNION SELECT inhrelid FROM pg_inherits, tree WHERE inhparent = oid),
    parts AS (SELECT c.*, pg_relation_size(oid) AS bytes FROM pg_class c JOIN tree USING (oid) WHERE relkind <> 'p')
    SELECT has_table_privilege($1, 'SELECT') AND NOT row_security_active($1) AND $1::regclass::oid >= 16384
           AND NOT EXISTS (SELECT FROM pg_extension WHERE extname IN ('citus', 'timescaledb'))
           AND (SELECT coalesce(bool_and(relam = (SELECT oid FROM pg_am WHERE amname = 'heap'))
                                AND count(*) * max(bytes) <= 8 * sum(bytes) + 1e8, false) FROM parts),
           ROW(extract(epoch FROM pg_postmaster_start_time()), extract(epoch FROM pg_stat_get_bgwriter_stat_reset_time()),
               pg_is_in_recovery(), current_setting('TimeZone'), current_setting('lc_monetary'),
               ARRAY(SELECT (oid, relfilenode) FROM parts ORDER BY oid),
               ARRAY(SELECT (attrelid, attnum, attname, atttypid, atttypmod, attmissingval::text, pg_get_expr(adbin, adrelid))::text
                     FROM tree JOIN pg_attribute ON attrelid = tree.oid AND attnum > 0
                     LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum AND attgenerated <> ''
                     ORDER BY attrelid, attnum),
               (SELECT sum(hashtextextended(enumlabel::text, oid::bigint)) FROM pg_enum WHERE $2::bool))::text,
           pg_snapshot_xmin(pg_current_snapshot())::text::bigint, pg_snapshot_xmax(pg_current_snapshot())::text::bigint";

/// By how many bits a page's number is shifted to give its bucket.
pub fn bucket_shift(pages: u64) -> u32 {
    pages.div_ceil(MAX_BUCKETS.into()).next_power_of_two().ilog2()
}

fn innermost(declared: &Type) -> &Type {
    match declared.kind() {
        Kind::Array(inner) | Kind::Domain(inner) | Kind::Range(inner) | Kind::Multirange(inner) => innermost(inner),
        _ => declared,
    }
}

/// The text of a composite or an object's id depends on more of the catalogue than the basis has.
fn is_self_contained(declared: &Type) -> bool {
    match declared.kind() {
        Kind::Simple => !declared.name().starts_with("reg") && *declared != Type::ACLITEM,
        kind => matches!(kind, Kind::Enum(_)),
    }
}

pub struct Versions {
    tracking: Tracking,
    from: String,
    pages: u64,
    shift: u32,
    next_transaction: u64,
}

impl Postgres {
    pub(crate) async fn versions_of(
        &self,
        session: &mut Session,
        relation: &Relation,
        described: &Described,
        types: &[&Type],
    ) -> Result<Option<Versions>> {
        let types = types.iter().map(|declared| innermost(declared)).collect_vec();
        // Ranges of pages are scanned directly from version 14 on.
        if !types.iter().all(|declared| is_self_contained(declared)) || self.server(session).await?.version < 140_000 {
            return Ok(None);
        }
        let has_enum = types.iter().any(|declared| matches!(declared.kind(), Kind::Enum(_)));
        let row = session.row(BASIS, &[&relation.from, &has_enum.to_string()]).await?;
        if !row.get::<_, bool>(0) {
            return Ok(None);
        }
        self.execute(session, PREFER_PAGES).await?;
        let (pages, [mark, next_transaction]) = (described.pages, [2, 3].map(|i| row.get::<_, i64>(i) as u64));
        let (shift, basis) = (bucket_shift(pages), row.get::<_, &str>(1));
        let tracking = Tracking { basis: format!("{shift} {basis}"), mark, has_checksums: false };
        Ok(Some(Versions { tracking, from: relation.from.clone(), pages, shift, next_transaction }))
    }
}

/// The planner cannot know that each range is small, and might scan the whole table for each.
pub const PREFER_PAGES: &str = "SET LOCAL enable_seqscan = off; SET LOCAL enable_tidscan = on";

impl Versions {
    /// So many that a query is of bounded size, and that a few connections can share even a small amount of work.
    fn buckets_per_query(&self, buckets: usize) -> usize {
        buckets.div_ceil(4).max(256).min((MAX_PAGES >> self.shift).max(1) as usize)
    }
}

impl Summariser<Wire> for Versions {
    fn tracking(&self) -> Tracking {
        self.tracking.clone()
    }

    fn columns(&self) -> Vec<(String, Wire)> {
        vec![("ctid".to_owned(), Wire::Page { shift: self.shift })]
    }

    /// As an `oid` an age is unsigned, so a row frozen so long ago that its age has wrapped round still looks old.
    /// One that happens to look new is only read again.
    fn summaries(&self, since: u64) -> Option<Vec<String>> {
        let Self { from, shift, .. } = self;
        if since > self.tracking.mark || self.next_transaction - since > MAX_TRANSACTIONS {
            return None;
        }
        let page = |bucket: &str| format!("concat('(', {bucket} << {shift}, ',0)')::tid");
        let (first, next, since) = (page("_dice.bucket"), page("(_dice.bucket + 1)"), since as u32);
        let buckets = self.pages.div_ceil(1 << shift) as usize;
        let step = self.buckets_per_query(buckets);
        let query = |start: usize| {
            format!(
                "SELECT bucket, rows, is_new::int::bigint FROM generate_series({start}::bigint, {}) AS _dice(bucket), LATERAL (\
                   SELECT count(*) AS rows, min(age(xmin)::oid) <= age('{since}'::xid)::oid AS is_new \
                   FROM {from} WHERE ctid >= {first} AND ctid < {next}) AS summary WHERE rows > 0",
                (start + step).min(buckets) - 1
            )
        };
        Some((0..buckets).step_by(step).map(query).collect())
    }

    fn fetch(&self, values: &str, buckets: &[u32]) -> Vec<String> {
        let query = |buckets: &[u32]| {
            let runs = buckets.chunk_by(|a, b| a + 1 == *b).map(|run| [run[0], run[run.len() - 1] + 1]).collect_vec();
            let [first, next] = [0, 1]
                .map(|end| runs.iter().map(|run| format!("\"({},0)\"", u64::from(run[end]) << self.shift)).join(","));
            format!(
                "SELECT found.* FROM unnest('{{{first}}}'::tid[], '{{{next}}}'::tid[]) AS _dice(first, next), LATERAL (\
                   SELECT {values} FROM {} WHERE ctid >= _dice.first AND ctid < _dice.next OFFSET 0) AS found",
                self.from
            )
        };
        buckets.chunks(self.buckets_per_query(buckets.len())).map(query).collect()
    }
}
