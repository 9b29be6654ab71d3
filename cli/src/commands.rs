use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::CommandFactory;
use dice_connectors::Registry;
use dice_core::{Error, Result, Source, Target, fingerprint};
use dice_job_spec::{Job, Template, redact};
use dice_layer::Layer;
use dice_pipeline::{DEFAULT_MEMORY, Options, Pipeline};
use dice_proto::RunOptions;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::args::{Cli, Command, JobInputs, RunFlags};
use crate::data_engine::converted;
use crate::init::init;
use crate::job_file::{endpoint, from_value, read_text};
use crate::progress::Progress;
use crate::{Exit, output};

pub async fn execute(cli: &Cli) -> Result<Exit> {
    match &cli.command {
        Command::Run { job, inputs, run: flags } => run(pipeline(inputs.load(job)?, flags)?, cli.json).await,
        Command::Copy { source, target, adopt, run: flags } => {
            let mut pipeline =
                pipeline((copy_job(source, target, *adopt, &flags.scope.tables)?, Registry::default()), flags)?;
            // The job selects them already, and there they may be globs or views.
            pipeline.options.tables.clear();
            run(pipeline, cli.json).await
        }
        Command::Plan { job, inputs, run: flags } => {
            let plan = pipeline(inputs.load(job)?, flags)?.plan().await?;
            let shown = output::plan(&converted(&plan)?);
            output::result(&plan, cli.json, |_| shown.clone());
            Ok(plan.status.into())
        }
        Command::Rejects(rejects) => rejects.execute(cli.json).await,
        Command::Validate { jobs, inputs } => validate(jobs, inputs, cli.json),
        Command::Init { url, to, name, output } => init(url, to.as_deref(), name.as_deref(), output.as_deref()).await,
        Command::Serve(serve) => serve.execute().await,
        Command::Job { command, server } => command.execute(&server.connect(cli.json)?).await,
        Command::Connection { command, server } => command.execute(&server.connect(cli.json)?).await,
        Command::Token { command, server } => command.execute(&server.connect(cli.json)?).await,
        Command::Audit { command, server } => command.execute(&server.connect(cli.json)?).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), "dice", &mut script);
            output::print(&String::from_utf8_lossy(&script));
            Ok(Exit::Done)
        }
    }
}

pub fn home() -> Result<PathBuf> {
    let platform = || directories::ProjectDirs::from("", "", "dice").map(|folders| folders.data_dir().to_owned());
    let chosen = std::env::var_os("DICE_HOME").filter(|home| !home.is_empty()).map(PathBuf::from);
    chosen.or_else(platform).ok_or_else(|| Error::config("there is no home folder").remedy("set DICE_HOME"))
}

type Connectors = (Arc<dyn Source>, Vec<Arc<dyn Target>>);

/// `registry` is asked for the source's as 0, and for each target's from 1.
pub fn connectors<'a>(job: &Job, registry: impl Fn(usize) -> &'a Registry) -> Result<Connectors> {
    let source = registry(0).source(&job.source).map_err(|error| error.at("source"))?;
    let target = |(i, name): (usize, String)| {
        registry(i + 1).target(&job.targets[i]).map_err(|error| error.at(format!("target {name}")))
    };
    Ok((source, job.target_names().into_iter().enumerate().map(target).collect::<Result<_>>()?))
}

pub fn layer(url: Option<&str>) -> Result<Layer> {
    match url {
        Some(url) => dice_connectors::open_layer(url).map_err(|error| error.at("--layer")),
        None => Layer::local(&home()?.join("layer")),
    }
}

pub fn options(given: RunOptions, memory: Option<usize>) -> Result<Options> {
    // With the layer elsewhere, a container may have no home that can be written to.
    let scratch = home().ok().map(|home| home.join("scratch")).filter(|folder| std::fs::create_dir_all(folder).is_ok());
    Ok(Options {
        tables: given.tables,
        full: given.full,
        allow_deletes: given.allow_deletes,
        backfill: given
            .backfill
            .map(|range| range.parse())
            .transpose()
            .map_err(|why| Error::config(why).at("backfill"))?,
        retry_rejects: given.retry_rejects,
        memory: memory.unwrap_or(DEFAULT_MEMORY),
        scratch: scratch.unwrap_or_else(std::env::temp_dir),
        cancel: cancel_on_signal()?,
        ..Options::default()
    })
}

pub fn pipeline((job, registry): (Job, Registry), flags: &RunFlags) -> Result<Pipeline> {
    let (source, targets) = connectors(&job, |_| &registry)?;
    let options = options((&flags.scope).into(), flags.budget.memory)?;
    Ok(Pipeline { job, source, targets, layer: layer(flags.layer.as_deref())?, options })
}

/// The first Ctrl-C or SIGTERM stops the run cleanly. A second ends the process, which is safe too.
pub fn cancel_on_signal() -> Result<CancellationToken> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let token = CancellationToken::new();
    let cancel = token.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            if cancel.is_cancelled() {
                std::process::exit(Exit::Failed as i32);
            }
            cancel.cancel();
        }
    });
    Ok(token)
}

pub async fn run(mut pipeline: Pipeline, as_json: bool) -> Result<Exit> {
    let progress = Arc::new(Progress::default());
    let observer = progress.clone();
    pipeline.options.observer = Arc::new(move |table, event| observer.show(table, event));
    let report = pipeline.run().await;
    progress.clear();
    output::result(&report, as_json, output::summary);
    output::run_problems(&report);
    Ok(Exit::from(&report))
}

/// The job's name comes from the two places, so that copying again moves only the changes.
fn copy_job(source: &str, target: &str, adopt: bool, tables: &[String]) -> Result<Job> {
    let (mut source, mut target) = (endpoint(source, "sqlite")?, endpoint(target, "files")?);
    let place = |endpoint: &serde_json::Value| {
        let url =
            dice_connectors::resolve(&Template::new(endpoint["url"].as_str().unwrap_or_default()), Path::new(""))?;
        Ok::<_, Error>(redact(url.expose()).into_owned())
    };
    let name = format!("copy-{}", &fingerprint(&(place(&source)?, place(&target)?))[..12]);
    if !tables.is_empty() {
        source["tables"] = json!(tables);
    }
    target["adopt"] = adopt.into();
    from_value(&json!({ "name": name, "source": source, "targets": [target] }))
}

fn validate(files: &[PathBuf], inputs: &JobInputs, as_json: bool) -> Result<Exit> {
    let connections = inputs.connections()?;
    let mut results = Vec::new();
    for path in files {
        let file = redact(&path.display().to_string()).into_owned();
        let unplaced = |message: String| (json!([{ "message": message }]), message);
        let checked = read_text(path).map_err(|error| unplaced(error.to_string())).and_then(|text| {
            let mut job =
                Job::parse(&text, &inputs.variables.values()).map_err(|found| (json!(found), found.render(&file)))?;
            // Without a connections file, the names may be a server's.
            connections
                .iter()
                .try_for_each(|known| known.apply(&mut job))
                .map_err(|why| unplaced(format!("{file}: {why}")))
        });
        match &checked {
            Ok(()) if !as_json => output::print(&format!("{file}: valid\n")),
            Ok(()) => {}
            Err((_, shown)) => eprintln!("error: {shown}"),
        }
        let problems = checked.err().map_or(json!([]), |(problems, _)| problems);
        results.push(json!({ "file": file, "valid": problems == json!([]), "problems": problems }));
    }
    output::result(&results, as_json, |_| String::new());
    Ok(if results.iter().all(|result| result["valid"] == true) { Exit::Done } else { Exit::Usage })
}
