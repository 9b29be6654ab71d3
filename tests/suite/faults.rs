//! Runs the pipeline in this process, with one side effect failing either before or after it happens.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use async_trait::async_trait;
use dice_connectors::Registry;
use dice_core::{Delivery, Error, ErrorKind, Found, Naming, Net, Receipt, Target, Version, Writer};
use dice_job_spec::Job;
use dice_layer::Layer;
use dice_pipeline::{Options, Pipeline, RunReport, Status};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{self as store, ObjectStore, ObjectStoreExt};

use crate::support::{Database, Place, Project, Sqlite};

/// Counts down the moments before and after each side effect, and fails at zero. If it is `fatal` all later
/// moments fail too, as they would for a process that had died.
#[derive(Debug)]
struct Fuse {
    left: AtomicI64,
    fatal: bool,
}

impl Fuse {
    fn moment<E>(&self, error: fn() -> E) -> Result<(), E> {
        let left = self.left.fetch_sub(1, Ordering::SeqCst);
        if left == 0 || (left < 0 && self.fatal) { Err(error()) } else { Ok(()) }
    }

    async fn around<T, E>(&self, error: fn() -> E, effect: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        self.moment(error)?;
        let done = effect.await?;
        self.moment(error).map(|()| done)
    }
}

#[derive(Debug)]
struct Faulty<T: ?Sized>(Arc<Fuse>, Arc<T>);

fn store_fault() -> store::Error {
    store::Error::Generic { store: "test", source: "injected fault".into() }
}

fn target_fault() -> Error {
    Error::new(ErrorKind::Transient, "injected fault")
}

impl fmt::Display for Faulty<InMemory> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.1.fmt(f)
    }
}

#[async_trait]
impl ObjectStore for Faulty<InMemory> {
    async fn put_opts(
        &self,
        path: &Path,
        bytes: store::PutPayload,
        options: store::PutOptions,
    ) -> store::Result<store::PutResult> {
        self.0.around(store_fault, self.1.put_opts(path, bytes, options)).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, store::Result<Path>>) -> BoxStream<'static, store::Result<Path>> {
        let (fuse, inner) = (self.0.clone(), self.1.clone());
        let delete = move |path: Path| {
            let (fuse, inner) = (fuse.clone(), inner.clone());
            async move { fuse.around(store_fault, inner.delete(&path)).await.map(|()| path.clone()) }
        };
        paths.and_then(delete).boxed()
    }

    async fn put_multipart_opts(
        &self,
        _: &Path,
        _: store::PutMultipartOptions,
    ) -> store::Result<Box<dyn store::MultipartUpload>> {
        panic!("a side effect that this test does not cover")
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: store::CopyOptions) -> store::Result<()> {
        panic!("a side effect that this test does not cover")
    }

    async fn get_opts(&self, path: &Path, options: store::GetOptions) -> store::Result<store::GetResult> {
        self.1.get_opts(path, options).await
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, store::Result<store::ObjectMeta>> {
        self.1.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> store::Result<store::ListResult> {
        self.1.list_with_delimiter(prefix).await
    }
}

impl Faulty<dyn Target> {
    /// Adds the moment between staging and publishing.
    fn staged(&self, delivery: Delivery) -> Delivery {
        let (fuse, permit) = (self.0.clone(), delivery.permit);
        Delivery { permit: async move { fuse.moment(target_fault).and(permit.await) }.boxed(), ..delivery }
    }
}

#[async_trait]
impl Target for Faulty<dyn Target> {
    fn naming(&self) -> Naming {
        self.1.naming()
    }

    async fn locate(&self) -> dice_core::Result<Option<(String, String)>> {
        self.1.locate().await
    }

    async fn evict(&self, writer: Writer) -> dice_core::Result<()> {
        self.1.evict(writer).await
    }

    async fn try_rows(&self, table: &dice_core::TargetTable, rows: dice_core::RecordBatch) -> dice_core::Result<()> {
        self.1.try_rows(table, rows).await
    }

    async fn inspect(&self, table: &str) -> dice_core::Result<Found> {
        self.1.inspect(table).await
    }

    async fn replace(&self, delivery: Delivery, version: Arc<dyn Version>) -> dice_core::Result<Receipt> {
        self.0.around(target_fault, self.1.replace(self.staged(delivery), version)).await
    }

    async fn merge(&self, delivery: Delivery, net: Net) -> dice_core::Result<Receipt> {
        self.0.around(target_fault, self.1.merge(self.staged(delivery), net)).await
    }
}

/// The report, and whether the fuse blew.
fn run(job: &Job, layer: &Arc<InMemory>, full: bool, moment: i64, fatal: bool) -> (RunReport, bool) {
    let (registry, fuse) = (Registry::default(), Arc::new(Fuse { left: moment.into(), fatal }));
    let pipeline = Pipeline {
        job: job.clone(),
        source: registry.source(&job.source).unwrap(),
        targets: vec![Arc::new(Faulty(fuse.clone(), registry.target(&job.targets[0]).unwrap()))],
        layer: Layer::new(Arc::new(Faulty(fuse.clone(), layer.clone()))),
        options: Options { full, ..Options::default() },
    };
    let report = tokio::runtime::Runtime::new().unwrap().block_on(pipeline.run());
    (report, fuse.left.load(Ordering::SeqCst) < 0)
}

/// Fails a first load, a merge and a reload at each of their moments. The table has no key, so that a
/// change applied twice would show.
pub fn each_side_effect<T: Place>() {
    let target = T::new();
    for (moment, fatal) in (0..).flat_map(|moment| [(moment, false), (moment, true)]) {
        let (source, layer, table) = (Sqlite::new(), Arc::default(), format!("t_{moment}_{fatal}"));
        source.sql(&format!("CREATE TABLE {table} (v text)"));
        let job = Project::new(source.config(), &[target.config()]).job.to_string();
        let job = Job::parse(&job, &Default::default()).unwrap();
        let mut any_blew = false;
        for (step, full) in [(0, false), (1, false), (2, true)] {
            let before = source.table(&table);
            source.sql(&format!(
                "DELETE FROM {table} WHERE rowid = {step}; INSERT INTO {table} VALUES ('a'), ('a'), ('{step}')"
            ));
            let (after, context) = (source.table(&table), format!("moment {moment}, fatal {fatal}, step {step}"));

            let (report, blew) = run(&job, &layer, full, moment, fatal);
            any_blew |= blew;
            if report.status == Status::Succeeded {
                assert_eq!(target.table(&table), after, "{context}");
            } else {
                assert!(format!("{report:?}").contains("injected fault"), "{context}: {report:?}");
                assert!(step == 0 || [&before, &after].contains(&&target.table(&table)), "{context}: half a load");
            }
            let (report, _) = run(&job, &layer, false, i64::MAX, false);
            assert_eq!(report.status, Status::Succeeded, "{context}: {report:?}");
            assert_eq!(target.table(&table), after, "{context}");
        }
        if !any_blew {
            assert!(moment > 12, "only {moment} moments were tried");
            return;
        }
    }
}
