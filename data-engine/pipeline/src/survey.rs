//! Works out which tables a run has, and where each goes, before anything is read or written.

use dice_core::{Catalog, Error, ErrorKind, Found, Result, SourceTable, fingerprint};
use dice_job_spec::{OnBadRow, TableSettings, glob_matches, is_glob, nearest};
use dice_layer::JobLayer;
use futures::future::{join, join_all};

use crate::{Pipeline, method, naming};

pub struct Survey {
    pub tables: Vec<TableJob>,
    /// Why the source could not be listed. `tables` then has those that the layer knows.
    pub source_error: Option<Error>,
    pub warnings: Vec<String>,
    /// Whether the layer has another team on record than the job's.
    pub changes_team: bool,
}

/// One table of a run.
pub struct TableJob {
    pub name: String,
    pub origin: SourceTable,
    pub settings: TableSettings,
    /// The columns that its settings must find.
    pub required: Vec<String>,
    /// The fingerprint of the table's source, or why it cannot be read.
    pub source: Result<String>,
    /// One for each target.
    pub places: Vec<Place>,
}

impl TableJob {
    pub fn quarantines(&self) -> bool {
        self.settings.on_bad_row == Some(OnBadRow::Quarantine)
    }
}

/// Where a table goes in one target.
pub struct Place {
    pub table: String,
    /// Why nothing can be delivered there.
    pub obstacle: Option<Error>,
    /// Whether a table there may be one that the job reads through a query or view.
    pub may_be_input: bool,
}

type Location = Result<Option<(String, String)>>;

impl Pipeline {
    pub(crate) async fn survey(&self, layer: &JobLayer) -> Result<Survey> {
        let changes_team = layer.team().await? != self.job.team;
        // Its pending commits would be delivered to this job's targets.
        if changes_team && self.options.own_layer_only && layer.id().await?.is_some() {
            let error = Error::new(ErrorKind::Refused, "the layer holds another team's job of this name");
            return Err(error.remedy("choose another name, or run the job once on this layer with `dice run`"));
        }
        let (catalog, locations) =
            join(self.source.discover(), join_all(self.targets.iter().map(|t| t.locate()))).await;
        let mut tables = Vec::new();
        if let Ok(Catalog { identity, tables: found, .. }) = &catalog {
            let source = |origin: &SourceTable| Ok(fingerprint(&(identity, &origin.schema, &origin.table)));
            tables.extend(found.iter().map(|origin| self.table_job(origin, source(origin), &locations)));
            self.protect_source(&mut tables, identity, &locations).await;
        }

        // Tables that cannot be read now may still have commits that a target has not had.
        let mut warnings = Vec::new();
        let names: Vec<_> = tables.iter().map(|table| table.name.as_str()).collect();
        let mut absent = Vec::new();
        for table in layer.tables_except(&names).await? {
            match table.head().await {
                Ok(head) => absent.extend(head.map(|head| head.definition)),
                Err(error) => warnings.push(error.to_string()),
            }
        }
        absent.retain(|known| self.source.selects(&known.origin));
        for known in &absent {
            let error = catalog.as_ref().err().cloned().unwrap_or_else(|| {
                let error = Error::new(ErrorKind::Schema, "the table is gone from the source; its targets are kept");
                error.remedy("if that is intended, name it in the source's \"exclude\"")
            });
            let table = self.table_job(&known.origin, Err(error), &locations);
            if table.name == known.name && tables.iter().all(|other| other.origin.name != known.origin.name) {
                tables.push(table);
            }
        }
        if let Ok(catalog) = &catalog {
            for (name, error) in &catalog.unmatched {
                if !tables.iter().any(|table| table.origin.names().contains(name)) {
                    let (schema, table) = (String::new(), name.clone());
                    let origin = SourceTable { name: name.clone(), schema, table, query: None, by_name_only: false };
                    tables.push(self.table_job(&origin, Err(error.clone()), &locations));
                }
            }
            warnings.extend(self.check_overrides(tables.iter().map(|table| &table.origin).chain(&catalog.others))?);
        }

        if let [only] = tables.as_mut_slice() {
            only.required = only.settings.named_columns().cloned().collect();
        }
        self.refuse_clashes(&mut tables);
        self.keep_requested(&mut tables, catalog.is_ok())?;
        if self.options.backfill.is_some()
            && catalog.is_ok()
            && !tables.iter().any(|table| method::is_cursor(&table.settings))
        {
            return Err(Error::config("--backfill is for tables with \"changes\": \"cursor\", and this run has none"));
        }
        Ok(Survey { tables, source_error: catalog.err(), warnings, changes_team })
    }

    fn table_job(&self, origin: &SourceTable, source: Result<String>, locations: &[Location]) -> TableJob {
        let names = origin.names();
        let settings = self.job.settings(&names);
        let own = names.iter().filter_map(|name| self.job.overrides.get(name));
        let bare = settings.rename.as_ref().unwrap_or(&origin.table);
        let place = |i: usize| {
            let pattern = self.job.targets[i].common().table_name;
            let table = naming::table_name(pattern, &self.job.name, &origin.schema, bare, self.targets[i].naming());
            let reserved = table.starts_with("_dice_").then(|| {
                Error::config("names that start with _dice_ are reserved").remedy("set \"rename\" for this table")
            });
            Place { table, obstacle: locations[i].as_ref().err().cloned().or(reserved), may_be_input: false }
        };
        TableJob {
            name: settings.rename.clone().unwrap_or_else(|| origin.name.clone()),
            origin: origin.clone(),
            required: own.flat_map(TableSettings::named_columns).cloned().collect(),
            places: (0..self.targets.len()).map(place).collect(),
            settings,
            source,
        }
    }

    /// Where a target is the source's own database: never reads the job's output, nor writes its input.
    async fn protect_source(&self, tables: &mut Vec<TableJob>, identity: &str, locations: &[Location]) {
        for (i, location) in locations.iter().enumerate() {
            let Ok(Some((_, schema))) = location.as_ref().map(|at| at.as_ref().filter(|at| at.0 == identity)) else {
                continue;
            };
            let is_indirect = tables.iter().any(|table| table.origin.query.is_some() || table.origin.by_name_only);
            tables.iter_mut().for_each(|table| table.places[i].may_be_input = is_indirect);
            let is_at = |table: &TableJob, name: &str| {
                let SourceTable { schema: in_schema, table, query, .. } = &table.origin;
                let ignore_case = self.targets[i].naming().tables_ignore_case;
                query.is_none()
                    && in_schema == schema
                    && (table == name || ignore_case && table.eq_ignore_ascii_case(name))
            };
            for name in tables.iter().map(|table| table.places[i].table.clone()).collect::<Vec<_>>() {
                if !tables.iter().any(|table| is_at(table, &name)) {
                    continue;
                }
                let found = self.targets[i].inspect(&name).await;
                if matches!(found, Ok(Found::Marked { marker, .. }) if marker.job == self.job.name) {
                    tables.retain(|table| !is_at(table, &name));
                    continue;
                }
                let error = Error::config(format!("{schema}.{name} is a table that this job reads"));
                let error = error.remedy("give the target another \"schema\" or a \"table_name\"");
                for table in tables.iter_mut().filter(|table| table.places[i].table == name) {
                    table.places[i].obstacle = Some(error.clone());
                }
            }
        }
    }

    /// A misspelt override would let through the very rows or columns that it was meant to keep out.
    /// A glob may be meant for tables to come, and gets only a warning.
    fn check_overrides<'a>(&self, existing: impl Iterator<Item = &'a SourceTable>) -> Result<Vec<String>> {
        let names: Vec<_> = existing.flat_map(SourceTable::names).collect();
        let unused = self.job.overrides.keys().filter(|pattern| !names.iter().any(|name| glob_matches(pattern, name)));
        let report = |pattern: &String| match is_glob(pattern) {
            true => Ok(format!("{pattern:?} in \"overrides\" matches no table")),
            false => Err(no_such_table("\"overrides\"", pattern, &names)),
        };
        unused.map(report).collect()
    }

    fn refuse_clashes(&self, tables: &mut [TableJob]) {
        let clash = |tables: &[TableJob], (a, b): (usize, usize), name: &str| {
            let (a, b) = (&tables[a].origin.name, &tables[b].origin.name);
            Error::config(format!("{a} and {b} would both be called {name}"))
        };
        for pair in naming::clashes(&tables.iter().map(|table| table.name.as_str()).collect::<Vec<_>>(), false) {
            let error = clash(tables, pair, &tables[pair.0].name).remedy("change \"rename\"");
            tables[pair.0].places.iter_mut().for_each(|place| place.obstacle = Some(error.clone()));
            tables[pair.0].source = Err(error);
        }
        for (i, target) in self.targets.iter().enumerate() {
            let names: Vec<_> = tables.iter().map(|table| table.places[i].table.as_str()).collect();
            for pair in naming::clashes(&names, target.naming().tables_ignore_case) {
                let error = clash(tables, pair, &tables[pair.0].places[i].table)
                    .remedy("set \"rename\" for one, or the target's \"table_name\" to \"{schema}_{table}\"");
                tables[pair.0].places[i].obstacle.get_or_insert(error);
            }
        }
    }

    fn keep_requested(&self, tables: &mut Vec<TableJob>, all_are_known: bool) -> Result<()> {
        let names = |table: &TableJob| table.origin.names().into_iter().chain([table.name.clone()]);
        let all: Vec<_> = tables.iter().flat_map(names).collect();
        let requested = &self.options.tables;
        if let Some(name) = requested.iter().find(|name| all_are_known && !all.contains(name)) {
            return Err(no_such_table("--table", name, &all));
        }
        tables.retain(|table| requested.is_empty() || names(table).any(|name| requested.contains(&name)));
        Ok(())
    }
}

fn no_such_table(what: &str, name: &str, known: &[String]) -> Error {
    let error = Error::config(format!("{what} names {name:?}, and the job's source has no such table"));
    match nearest(name, known.iter().map(String::as_str)) {
        Some(near) => error.remedy(format!("did you mean {near:?}?")),
        None => error,
    }
}
