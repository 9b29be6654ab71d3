//! The statements that create, reload and merge one table, inside a delivery's transaction.

use dice_core::{BatchStream, Error, ErrorKind, Net, Result, Schema};
use itertools::Itertools;

use super::{Existing, TableName, TargetDialect, TypedColumn};

const STAGE: &str = "_dice_stage";

pub struct TableWriter<'a, D: TargetDialect> {
    pub database: &'a D,
    pub session: &'a mut D::Session,
    pub name: &'a TableName,
    pub schema: &'a Schema,
    pub columns: Vec<TypedColumn>,
}

impl<D: TargetDialect> TableWriter<'_, D> {
    pub async fn create(&mut self, rows: BatchStream<'static>) -> Result<()> {
        let (before, after) = D::create(self.name, &self.columns, &self.schema.key_names());
        self.execute(&before).await?;
        self.insert(rows, true).await?;
        self.execute(&after).await.map(drop)
    }

    /// Replaces the rows and keeps the table, with whatever depends on it.
    pub async fn reload(&mut self, existing: &Existing, own: &[TypedColumn], rows: BatchStream<'static>) -> Result<()> {
        let has = |columns: &[TypedColumn], name: &str| columns.iter().any(|column| column.name == name);
        let theirs = existing.columns.iter().filter(|c| !has(own, &c.name) && !has(&self.columns, &c.name));
        let columns: Vec<_> = self.columns.iter().chain(theirs).cloned().collect();
        self.protect_referrers(existing)?;
        let in_place = existing.referenced;
        if !in_place {
            self.execute(&D::clear(self.name, existing)).await?;
        }
        self.database.reshape(self.session, self.name, existing, &columns, &self.schema.key_names()).await?;
        if !in_place {
            return self.insert(rows, existing.plain).await.map(drop);
        }

        // Emptying the table would break the foreign keys that point at it, or cascade along them.
        let (table, same_key, all) =
            (&self.name.sql, self.same_key(), self.quoted(&self.schema.positions()).join(", "));
        let delete = format!("DELETE FROM {table} AS t WHERE NOT EXISTS (SELECT 1 FROM {STAGE} AS s WHERE {same_key})");
        let insert = format!(
            "INSERT INTO {table} ({all}) SELECT {all} FROM {STAGE} AS s \
             WHERE NOT EXISTS (SELECT 1 FROM {table} AS t WHERE {same_key})"
        );
        let statements = [Some(delete), self.update(), Some(insert)].into_iter().flatten().join("; ");
        self.with_staged(&self.schema.positions(), rows, &statements).await.map(drop)
    }

    /// Adds and widens columns in place.
    pub async fn evolve(&mut self, existing: &Existing, own: &[TypedColumn]) -> Result<()> {
        let has = |columns: &[TypedColumn], name: &str| columns.iter().any(|column| column.name == name);
        let statement = |column: &TypedColumn| {
            // A column that the user made or dropped has other values than the layer thinks.
            let is_new = !has(&existing.columns, &column.name);
            let statement = D::alter(&self.name.sql, column, is_new).filter(|_| is_new != has(own, &column.name));
            statement.ok_or_else(|| {
                Error::new(ErrorKind::Drift, format!("column {} cannot be changed in place", column.name))
            })
        };
        let changed = self.columns.iter().filter(|column| !own.contains(column) || !existing.columns.contains(column));
        let statements: Vec<_> = changed.map(statement).try_collect()?;
        self.execute(&statements.join("; ")).await.map(drop)
    }

    /// Loads rows into a temporary table, which has the real one's checks if it has the same columns.
    pub async fn try_rows(&mut self, existing: Option<&Existing>, rows: BatchStream<'static>) -> Result<()> {
        let is_same =
            existing.is_some_and(|existing| self.columns.iter().all(|column| existing.columns.contains(column)));
        let definition =
            D::like(self.name).filter(|_| is_same).unwrap_or_else(|| TypedColumn::definitions::<D>(&self.columns));
        self.execute(&format!("CREATE TEMPORARY TABLE {STAGE} ({definition})")).await?;
        self.database.load(self.session, STAGE, self.schema, &self.columns, rows, false).await.map(drop)
    }

    /// Deletes come first, since a new key may equal an old one in the target's eyes.
    pub async fn merge(&mut self, existing: &Existing, Net { from, to, changes }: Net) -> Result<()> {
        let (identity, all) = (self.schema.identity(), self.schema.positions());
        if !changes.deleted.is_empty() {
            self.protect_referrers(existing)?;
            let deleted = self.with_staged(&identity, from.read(&changes.deleted, &identity), &self.delete()).await?;
            expect("delete", changes.deleted.len(), deleted)?;
        }
        if let Some(update) = self.update().filter(|_| !changes.updated.is_empty()) {
            let updated = self.with_staged(&all, to.read(&changes.updated, &all), &update).await?;
            expect("update", changes.updated.len(), updated)?;
        }
        if !changes.inserted.is_empty() {
            expect("insert", changes.inserted.len(), self.insert(to.read(&changes.inserted, &all), false).await?)?;
        }
        Ok(())
    }

    /// Without a key, an update is a delete and an insert, which would cascade to rows that are not dice's.
    fn protect_referrers(&self, existing: &Existing) -> Result<()> {
        if !existing.referenced || !self.schema.key.is_empty() {
            return Ok(());
        }
        let error = Error::new(ErrorKind::Refused, "other tables' foreign keys point at this table, and it has no key");
        Err(error.remedy("set \"key\" to the columns that they refer to"))
    }

    fn delete(&self) -> String {
        let (table, identity) = (&self.name.sql, self.quoted(&self.schema.identity()));
        if !self.schema.key.is_empty() {
            let key = identity.join(", ");
            return format!("DELETE FROM {table} WHERE ({key}) IN (SELECT {key} FROM {STAGE})");
        }
        // Of identical rows, only as many go as were staged.
        let text = |alias: &str| D::row_text(&identity.iter().map(|column| format!("{alias}.{column}")).collect_vec());
        let (address, of_target, of_staged) = (D::ROW_ADDRESS, text("t"), text("s"));
        format!(
            "DELETE FROM {table} WHERE {address} IN (SELECT address FROM (\
               SELECT t.{address} AS address, gone.copies, row_number() OVER (PARTITION BY gone.content) AS copy \
               FROM {table} AS t JOIN (SELECT {of_staged} AS content, count(*) AS copies FROM {STAGE} AS s GROUP BY 1) \
               AS gone ON {of_target} = gone.content) AS numbered WHERE copy <= copies)"
        )
    }

    /// `None` where every column is part of the key.
    fn update(&self) -> Option<String> {
        let values: Vec<_> = self.schema.positions().into_iter().filter(|i| !self.schema.key.contains(i)).collect();
        let assignments = self.quoted(&values).iter().map(|column| format!("{column} = s.{column}")).join(", ");
        let (table, same_key) = (&self.name.sql, self.same_key());
        (!values.is_empty())
            .then(|| format!("UPDATE {table} AS t SET {assignments} FROM {STAGE} AS s WHERE {same_key}"))
    }

    fn same_key(&self) -> String {
        self.quoted(&self.schema.key).iter().map(|column| format!("t.{column} = s.{column}")).join(" AND ")
    }

    fn quoted(&self, positions: &[usize]) -> Vec<String> {
        positions.iter().map(|&i| D::quote(&self.columns[i].name)).collect()
    }

    /// Loads rows into a temporary table, and runs `sql` against it.
    async fn with_staged(&mut self, positions: &[usize], rows: BatchStream<'static>, sql: &str) -> Result<u64> {
        let columns: Vec<_> = positions.iter().map(|&i| self.columns[i].clone()).collect();
        self.execute(&format!("CREATE TEMPORARY TABLE {STAGE} ({})", TypedColumn::definitions::<D>(&columns))).await?;
        self.database.load(self.session, STAGE, &self.schema.project(positions), &columns, rows, false).await?;
        self.execute(&format!("ANALYZE {STAGE}")).await?;
        let changed = self.execute(sql).await?;
        self.execute(&format!("DROP TABLE {STAGE}")).await.and(Ok(changed))
    }

    async fn insert(&mut self, rows: BatchStream<'static>, fresh: bool) -> Result<u64> {
        self.database.load(self.session, &self.name.sql, self.schema, &self.columns, rows, fresh).await
    }

    async fn execute(&mut self, sql: &str) -> Result<u64> {
        if sql.is_empty() { Ok(0) } else { self.database.execute(self.session, sql).await }
    }
}

fn expect(verb: &str, wanted: u64, changed: u64) -> Result<()> {
    if wanted == changed {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Drift, format!("someone else altered it: {changed} rows to {verb}, not {wanted}")))
}
