use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::CommandFactory;
use dice_connectors::Registry;
use dice_core::{Error, Result, fingerprint};
use dice_job_spec::{Job, Template, redact, replace_password};
use dice_layer::Layer;
use dice_pipeline::{DEFAULT_MEMORY, Options, Pipeline};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::args::{Cli, Command, JobInputs, RunFlags};
use crate::job_file::{endpoint, from_value, read_text};
use crate::progress::Progress;
use crate::{Exit, output};

pub async fn execute(cli: &Cli) -> Result<Exit> {
    match &cli.command {
        Command::Run { job, inputs, run: flags } => run(pipeline(inputs.load(job)?, flags)?, cli.json).await,
        Command::Copy { source, target, adopt, run: flags } => {
            let mut pipeline =
                pipeline((copy_job(source, target, *adopt, &flags.tables)?, Registry::default()), flags)?;
            // The job selects them already, and there they may be globs or views.
            pipeline.options.tables.clear();
            run(pipeline, cli.json).await
        }
        Command::Plan { job, inputs, run: flags } => {
            let plan = pipeline(inputs.load(job)?, flags)?.plan().await?;
            output::result(&plan, cli.json, output::plan);
            Ok(plan.status.into())
        }
        Command::Validate { jobs, inputs } => validate(jobs, inputs, cli.json),
        Command::Init { url, to, name, output } => init(url, to.as_deref(), name.as_deref(), output.as_deref()).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), "dice", &mut script);
            output::print(&String::from_utf8_lossy(&script));
            Ok(Exit::Done)
        }
    }
}

fn home() -> Result<PathBuf> {
    let platform = || directories::ProjectDirs::from("", "", "dice").map(|folders| folders.data_dir().to_owned());
    let chosen = std::env::var_os("DICE_HOME").filter(|home| !home.is_empty()).map(PathBuf::from);
    chosen.or_else(platform).ok_or_else(|| Error::config("there is no home folder").remedy("set DICE_HOME"))
}

fn pipeline((job, registry): (Job, Registry), flags: &RunFlags) -> Result<Pipeline> {
    let source = registry.source(&job.source).map_err(|error| error.at("source"))?;
    let target = |(config, name)| registry.target(config).map_err(|error| error.at(format!("target {name}")));
    let targets = job.targets.iter().zip(job.target_names()).map(target).collect::<Result<_>>()?;
    let layer = match &flags.layer {
        Some(url) => {
            dice_core::resolve_path(&Template::new(url), Path::new("")).map_err(|error| error.at("--layer"))?
        }
        None => home()?.join("layer"),
    };
    // With the layer elsewhere, a container may have no home that can be written to.
    let scratch = home().ok().map(|home| home.join("scratch")).filter(|folder| std::fs::create_dir_all(folder).is_ok());
    let options = Options {
        tables: flags.tables.clone(),
        full: flags.full,
        allow_deletes: flags.allow_deletes,
        memory: flags.memory.unwrap_or(DEFAULT_MEMORY),
        scratch: scratch.unwrap_or_else(std::env::temp_dir),
        cancel: cancel_on_signal()?,
        ..Options::default()
    };
    Ok(Pipeline { job, source, targets, layer: Layer::local(&layer)?, options })
}

/// The first Ctrl-C or SIGTERM stops the run cleanly. A second ends the process, which is safe too.
fn cancel_on_signal() -> Result<CancellationToken> {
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

async fn run(mut pipeline: Pipeline, as_json: bool) -> Result<Exit> {
    let progress = Arc::new(Progress::default());
    let observer = progress.clone();
    pipeline.options.observer = Arc::new(move |table, event| observer.show(table, event));
    let report = pipeline.run().await;
    progress.clear();
    output::result(&report, as_json, output::summary);
    output::run_problems(&report);
    Ok(report.error.as_ref().map_or(report.status.into(), Exit::from))
}

/// The job's name comes from the two places, so that copying again moves only the changes.
fn copy_job(source: &str, target: &str, adopt: bool, tables: &[String]) -> Result<Job> {
    let (mut source, mut target) = (endpoint(source, "sqlite")?, endpoint(target, "files")?);
    let place = |endpoint: &serde_json::Value| {
        let url = dice_core::resolve(&Template::new(endpoint["url"].as_str().unwrap_or_default()), Path::new(""))?;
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
                Job::parse(&text, &inputs.variables()).map_err(|found| (json!(found), found.render(&file)))?;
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

async fn init(url: &str, to: Option<&str>, name: Option<&str>, file: Option<&Path>) -> Result<Exit> {
    let source = endpoint(url, "sqlite")?;
    let mut job = json!({ "name": "job", "source": source, "targets": [{ "type": "files", "url": "out" }] });
    let catalog = Registry::default().source(&from_value(&job)?.source)?.discover().await?;

    let database = Path::new(&catalog.identity).file_stem().unwrap_or_default().to_string_lossy();
    let suggested = database.replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-");
    let name =
        name.unwrap_or(Some(suggested.trim_matches(['-', '_'])).filter(|name| !name.is_empty()).unwrap_or("job"));
    let outside = catalog.others.iter().filter(|table| !table.by_name_only && table.name != table.table);
    let tables: Vec<_> = catalog.tables.iter().chain(outside).collect();
    if tables.is_empty() {
        return Err(Error::config("the source has no tables"));
    }
    let mut target =
        to.map_or(Ok(json!({ "type": "files", "url": format!("out/{name}") })), |to| endpoint(to, "files"))?;
    if tables.iter().any(|table| table.schema != tables[0].schema) {
        target["table_name"] = "{schema}_{table}".into();
    }
    job["name"] = name.into();
    job["source"]["tables"] = tables.iter().map(|table| table.name.as_str()).collect();
    job["targets"][0] = target;
    for (pointer, variable) in [("/source/url", "SOURCE_PASSWORD"), ("/targets/0/url", "TARGET_PASSWORD")] {
        let url = job.pointer_mut(pointer).expect("both were just set");
        let hidden = replace_password(url.as_str().unwrap_or_default(), &format!("${{env:{variable}}}")).into_owned();
        if *url != hidden {
            eprintln!("The job does not hold the password: set {variable} before you run it.");
            *url = hidden.into();
        }
    }
    from_value(&job)?;

    let text = format!("{job:#}\n");
    let Some(file) = file else {
        output::print(&text);
        return Ok(Exit::Done);
    };
    let written = std::fs::File::create_new(file).and_then(|mut new| new.write_all(text.as_bytes()));
    written.map_err(|error| Error::config(error).at(file.display()))?;
    eprintln!("Wrote a job for {} tables. Next: dice plan {}", tables.len(), file.display());
    Ok(Exit::Done)
}
