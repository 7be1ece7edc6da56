//! `shortlist doctor`: what this machine is, how shortlist would run on it, and what stands in the way.
//!
//! It downloads nothing and loads no weights. Finding problems is its job, so they are not a failure.

use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;

use super::table::table;
use crate::app::{Config, Footprint};
use crate::llm::plan::{Plan, Refusal, Shape};
use crate::llm::{Device, DeviceChoice, dialect_of};
use crate::machine::board::{self, Root};
use crate::machine::budget::Megabytes;
use crate::machine::measure::{Description, Meter};
use crate::models::{self, Llm};

#[derive(clap::Args)]
pub struct Doctor {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub fn run(self, config: &Config) -> Result<()> {
        let report = Report::new(config)?;
        let text = if self.json { serde_json::to_string(&report)? } else { report.text() };
        Ok(writeln!(io::stdout(), "{text}")?)
    }
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    simulated: bool,
    board: Option<board::Jetson>,
    l4t: Option<String>,
    jetpack: Option<&'static str>,
    power_mode: Option<board::PowerMode>,
    cpu: board::Cpu,
    kernels: board::Kernels,
    cuda: Cuda,
    /// Where the model would run.
    device: String,
    sensor: Description,
    memory: board::Memory,
    /// Absent if the model is not pulled, or does not fit.
    plan: Option<Plan>,
    /// Present with a plan and `--tools`.
    #[serde(skip_serializing_if = "Option::is_none")]
    catalog: Option<Footprint>,
    models: Vec<Model>,
    problems: Vec<Problem>,
}

#[derive(Serialize)]
struct Cuda {
    built_in: bool,
    device: Option<String>,
}

#[derive(Serialize)]
struct Model {
    role: &'static str,
    name: String,
    /// Absent if it is not pulled.
    path: Option<PathBuf>,
}

#[derive(Serialize)]
struct Problem {
    message: String,
    cure: String,
}

impl Problem {
    fn new(message: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { message: message.into(), cure: cure.into() }
    }

    /// A warning at start gives its cause, a semicolon, and its cure.
    fn from_warning(warning: &str) -> Self {
        let (message, cure) = warning.split_once("; ").unwrap_or((warning, "see docs/jetson.md"));
        Self::new(message, cure)
    }
}

impl Report {
    fn new(config: &Config) -> Result<Self> {
        let root = config.root();
        let release = board::release(&root);
        let sensor = Meter::start(&root).describe();
        let gpu = Device::gpu();
        let choice = config.device.unwrap_or_default();
        let device = gpu.clone().ok().filter(|_| choice != DeviceChoice::Cpu).unwrap_or(Device::Cpu);

        let mut problems: Vec<_> =
            config.machine_warnings().iter().map(|w| Problem::from_warning(w)).collect();
        if choice == DeviceChoice::Cuda || (choice == DeviceChoice::Auto && cfg!(feature = "cuda")) {
            problems.extend(gpu.as_ref().err().map(|cause| Problem::from_warning(cause)));
        }
        problems.extend(board_problems(&root));
        problems.extend(sensor.problems.iter().map(|problem| Problem::new(&problem.message, &problem.cure)));
        let (llm, models) = find_models(config, &device, &mut problems)?;
        let (mut models, mut larger) = (Vec::from(models), None);
        let is_another = |name: &&str| config.fallback.is_some() || *name != models[0].name;
        if let Some(name) = config.local_fallback(&device).filter(is_another) {
            larger = pulled(name, models::pulled_llm(Some(name), false), &mut problems);
            let path = larger.as_ref().map(|llm| llm.path.clone());
            models.push(Model { role: "fallback", name: name.into(), path });
        }
        let plan = llm.clone().and_then(|llm| {
            let alone = config.plan(&llm, device.clone());
            let alone = alone.map_err(|error| problems.push(plan_problem(error, &llm))).ok()?;
            let Some(larger) = larger else { return Some(alone) };
            let shared =
                || anyhow::Ok(alone.shared(&Shape::of_llm(&llm)?, &larger.name, &Shape::of_llm(&larger)?)?.0);
            Some(shared().map_err(|error| problems.push(plan_problem(error, &larger))).unwrap_or(alone))
        });
        let catalog = llm.zip(plan.as_ref()).and_then(|(llm, plan)| {
            let unread = |error| problems.push(Problem::new(format!("{error:#}"), "see `shortlist check`"));
            config.footprint(&llm, plan).map_err(unread).ok()?
        });
        Ok(Self {
            catalog,
            version: env!("CARGO_PKG_VERSION"),
            simulated: root.is_simulated(),
            board: board::jetson(&root),
            l4t: release.map(|release| release.to_string()),
            jetpack: release.and_then(board::Release::jetpack),
            power_mode: board::power_mode(&root),
            cpu: board::cpu(&root),
            kernels: board::kernels(),
            cuda: Cuda { built_in: cfg!(feature = "cuda"), device: gpu.ok().and_then(Device::gpu_name) },
            device: device.to_string(),
            sensor,
            memory: board::memory(&root),
            plan,
            models,
            problems,
        })
    }

    fn text(&self) -> String {
        let mut rows = Vec::new();
        for (label, value) in self.facts() {
            let labels = [label].into_iter().chain(std::iter::repeat(""));
            rows.extend(labels.zip(value.lines()).map(|(label, line)| vec![label.into(), line.into()]));
        }
        let problems = self.problems.iter().map(|p| format!("problem: {}\n   cure: {}", p.message, p.cure));
        let verdict = self.problems.is_empty().then(|| "No problems found.".to_owned());
        [table(&rows, 2)].into_iter().chain(problems).chain(verdict).collect::<Vec<_>>().join("\n\n")
    }

    /// A fact with an empty value is left out.
    fn facts(&self) -> Vec<(&'static str, String)> {
        let board = self.board.as_ref().map_or("not a Jetson".into(), |b| format!("{} ({})", b.name, b.soc));
        let jetpack =
            self.l4t.as_ref().map(|l4t| format!("{} (L4T {l4t})", self.jetpack.unwrap_or("unknown")));
        let cuda = match (&self.cuda.device, self.cuda.built_in) {
            (Some(name), _) => name,
            (None, true) => "built in, but no GPU was found",
            (None, false) => "not built in",
        };
        let kernels = Some(self.kernels.compiled.join(", ")).filter(|names| !names.is_empty());
        let (available, total) = (Megabytes(self.memory.usable_bytes()), Megabytes(self.memory.total_bytes));
        let mut facts = vec![
            ("Version", self.version.into()),
            ("Board", format!("{board}{}", if self.simulated { ", simulated" } else { "" })),
            ("JetPack", jetpack.unwrap_or_default()),
            ("Power mode", self.power_mode.as_ref().map(ToString::to_string).unwrap_or_default()),
            ("CPU", format!("{}, cores: {}", self.cpu.name.as_deref().unwrap_or("unknown"), self.cpu.cores)),
            ("CPU kernels", kernels.unwrap_or("generic".into())),
            ("CUDA", cuda.into()),
            ("Power sensor", sensor_text(&self.sensor)),
            ("Memory", format!("{available} usable, of {total}")),
            ("Memory plan", self.plan.as_ref().map_or("none".into(), ToString::to_string)),
            ("Catalog", self.catalog.as_ref().map(ToString::to_string).unwrap_or_default()),
        ];
        facts.extend(["Model", "Embedder", "Fallback"].into_iter().zip(&self.models).map(
            |(label, model)| {
                let place = model.path.as_ref().map_or("not pulled".into(), |path| path.to_string_lossy());
                (label, format!("{} ({place})", model.name))
            },
        ));
        facts
    }
}

fn sensor_text(sensor: &Description) -> String {
    let lag = sensor.lag_ms.map(|ms| format!(", averaged over {ms:.0} ms")).unwrap_or_default();
    let source = sensor.source.as_ref().map_or("none".into(), |source| format!("{source}, readable{lag}"));
    let rails = sensor.rails.iter().map(|rail| {
        let watts = rail.watts.map(|watts| format!(" {watts:.2} W")).unwrap_or_default();
        format!("\n  {}{watts}{}", rail.name, if rail.counted { " (counted)" } else { "" })
    });
    [source].into_iter().chain(rails).collect()
}

fn board_problems(root: &Root) -> Vec<Problem> {
    let mut problems = Vec::new();
    // A board gives the video group only the right to read it.
    let nvmap = std::fs::File::open(root.path("/dev/nvmap"));
    if nvmap.is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
        let cure = "run `sudo usermod -aG video,render $USER`, and log in again";
        problems.push(Problem::new("this user cannot open /dev/nvmap, which CUDA needs", cure));
    }
    if std::env::var_os("GGML_CUDA_ENABLE_UNIFIED_MEMORY").is_some() && board::is_jetson(root) {
        let message = "GGML_CUDA_ENABLE_UNIFIED_MEMORY is set, which adds no memory on a Jetson";
        problems.push(Problem::new(message, "unset it: any value, even 0, turns it on"));
    }
    let throttled = board::throttled(root);
    if !throttled.is_empty() {
        let message = format!("heat is holding the clocks down ({})", throttled.join(", "));
        problems.push(Problem::new(message, "check the fan and the airflow, or choose a lower power mode"));
    }
    if let Some(events) = board::over_current_events(root).filter(|&events| events > 0) {
        let message =
            format!("{events} over-current or under-voltage events have throttled the board since boot");
        problems.push(Problem::new(message, "check the power supply, or choose a lower mode with nvpmodel"));
    }
    problems
}

/// The language model is given only if a plan can be made with it.
fn find_models(
    config: &Config,
    device: &Device,
    problems: &mut Vec<Problem>,
) -> Result<(Option<Llm>, [Model; 2])> {
    let name = config.model_name()?.unwrap_or(models::default_llm(config.is_accelerated(device)));
    let embedder = config.embedder.as_deref().unwrap_or(models::DEFAULT_EMBEDDER);
    let llm = pulled(name, models::pulled_llm(Some(name), false), problems);
    let files = models::pulled_embedder(Some(embedder));
    let mut is_sound = files.is_ok();
    let files = pulled(embedder, files, problems);
    if let Err(error) = check_adapters(config, llm.clone(), files.clone()) {
        problems.push(Problem::new(format!("{error:#}"), "see docs/models.md and docs/training.md"));
        is_sound = false;
    }
    let found = [
        Model { role: "llm", name: name.into(), path: llm.as_ref().map(|llm| llm.path.clone()) },
        Model { role: "embedder", name: embedder.into(), path: files.map(|files| files.weights) },
    ];
    Ok((llm.filter(|_| is_sound), found))
}

/// Whether the adapters in use are whole, and those of `--adapter` fit the models that are pulled.
fn check_adapters(
    config: &Config,
    mut llm: Option<Llm>,
    mut files: Option<models::EmbedderFiles>,
) -> Result<()> {
    if let Some(trained) = config.trained()? {
        llm = llm.map(|llm| trained.on_llm(llm)).transpose()?;
        files = files.map(|files| trained.on_embedder(files)).transpose()?;
    }
    llm.and_then(|llm| llm.adapter).as_ref().map(dialect_of).transpose()?;
    files.and_then(|files| files.adapter).iter().try_for_each(|adapter| adapter.read().map(drop))
}

fn pulled<T>(name: &str, found: Result<Option<T>>, problems: &mut Vec<Problem>) -> Option<T> {
    problems.push(match found {
        Ok(Some(model)) => return Some(model),
        Ok(None) => {
            Problem::new(format!("{name} is not pulled"), format!("run `shortlist models pull {name}`"))
        }
        Err(error) => {
            Problem::new(format!("{error:#}"), "correct that, or choose a model from `shortlist models list`")
        }
    });
    None
}

fn plan_problem(error: anyhow::Error, llm: &Llm) -> Problem {
    match error.downcast::<Refusal>() {
        Ok(refusal) => Problem::new(refusal.message, refusal.cure),
        Err(error) => Problem::new(format!("{error:#}"), format!("replace {}", llm.path.display())),
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{Permissions, set_permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::machine::board::simulated::Tree;

    #[test]
    fn a_memory_device_that_can_only_be_read_is_no_problem() {
        let tree = Tree::empty();
        tree.write("/dev/nvmap", "");
        let problems = |mode| {
            for (path, mode) in [("/", 0o755), ("/dev", 0o755), ("/dev/nvmap", mode)] {
                set_permissions(tree.path(path), Permissions::from_mode(mode)).unwrap();
            }
            let root = Root::new(Some(tree.folder()));
            // Root may open anything, so a thread of its own gives that up.
            let as_a_user = std::thread::spawn(move || {
                // SAFETY: the call takes no pointer, and changes only this thread.
                unsafe { libc::setfsuid(65534) };
                board_problems(&root).len()
            });
            as_a_user.join().unwrap()
        };
        assert_eq!([0o444, 0o000].map(problems), [0, 1]);
    }
}
