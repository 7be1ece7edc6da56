//! `shortlist bench`: flags in, a run's tables out.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};

use super::input::printable;
use super::table::table;
use crate::app::Config;
use crate::base::settings::{Usage, list_or};
use crate::bench::gates::Gates;
use crate::bench::import::Import;
use crate::bench::limits::Limits;
use crate::bench::plan::{DecoyOrder, Design};
use crate::bench::report;
use crate::bench::session::{Rig, Session};
use crate::bench::store::Results;
use crate::bench::suite::Suite;
use crate::bench::summary::Summary;
use crate::bench::trial::Arm;
use crate::callers::FallbackSettings;
use crate::catalog::Catalog;
use crate::llm::EngineSettings;
use crate::models::Llm;
use crate::router::{Options, Strategy};

const DEFAULT_SIZES: [usize; 6] = [5, 10, 25, 50, 100, usize::MAX];
const DEFAULT_MENU_SIZES: [usize; 2] = [1, 3];
/// Few enough for a sweep to end in minutes on two cores.
const DEFAULT_CASES: usize = 6;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Bench {
    #[command(subcommand)]
    command: Option<Command>,
    /// A folder with tools.json and cases.jsonl or cases.csv [default: the built-in robot example]
    #[arg(long, value_name = "DIR")]
    suite: Option<PathBuf>,
    /// Cases for the tools of --suite or --tools: JSON Lines, or CSV of request and tool
    #[arg(long, value_name = "FILE")]
    cases: Option<PathBuf>,
    /// Catalog sizes; `all` alone runs every case on the whole catalog [default: 5,10,25,50,100,all]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = size)]
    sizes: Vec<usize>,
    /// What to compare; `oracle` is offered just the right tools [default: all five]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    strategies: Vec<Arm>,
    /// The most cases [default: 6 in a sweep of sizes, else all]
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroUsize>,
    /// The most nested catalogs [default: as many as the cases need, and at least 2]
    #[arg(long, value_name = "N")]
    catalogs: Option<NonZeroUsize>,
    /// Tools with which to pad a small catalog; may be repeated
    #[arg(long, value_name = "PATH")]
    decoys: Vec<PathBuf>,
    /// Which decoys join a catalog first
    #[arg(long, value_name = "ORDER", default_value = "nearest")]
    decoy_order: DecoyOrder,
    /// How often each request is timed, up to 100
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=100))]
    repeats: u8,
    /// Also run the full list with the right tool in each fifth of it
    #[arg(long)]
    needle: bool,
    /// Measure retrieval alone, without a language model
    #[arg(long, conflicts_with_all = ["sizes", "strategies", "catalogs", "repeats", "needle"])]
    #[arg(conflicts_with_all = ["max_p95_ms", "max_joules", "min_right", "min_right_calls", "max_harmful_calls"])]
    retrieval_only: bool,
    /// Warm each tool's prefix first, as the daemon does, in catalogs of up to this many tools
    #[arg(long, value_name = "N", default_value_t = 128)]
    warm: usize,
    /// The most tokens in a reply
    #[arg(long, value_name = "N", default_value = "256")]
    max_tokens: NonZeroUsize,
    /// Decides the cases, the decoys and the order of the tools
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    gates: Gates,
    /// The folder for the results; a run that is there is resumed [default: under bench-results]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make the report of a run again, or compare several runs case by case
    Report {
        /// The folders of the runs; each later one is compared with the first
        #[arg(required = true, value_name = "DIR")]
        runs: Vec<PathBuf>,
        /// The folder for the report [default: the run's own folder, or bench-report for several]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        #[command(flatten)]
        limits: Limits,
        #[command(flatten)]
        gates: Gates,
    },
    /// Make a suite from question files of the Berkeley Function Calling Leaderboard
    Import {
        #[arg(required = true, value_name = "FILE")]
        questions: Vec<PathBuf>,
        /// The folder of the answers [default: possible_answer beside each file]
        #[arg(long, value_name = "DIR")]
        answers: Option<PathBuf>,
        /// The folder of the new suite
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
}

impl Bench {
    pub fn run(self, config: &Config) -> Result<()> {
        match &self.command {
            None => self.measure(config),
            Some(Command::Report { runs, out, limits, gates }) => {
                let own = if let [one] = &runs[..] { one.as_path() } else { Path::new("bench-report") };
                let mut runs = runs.iter().map(|folder| Results::read(folder)).collect::<Result<Vec<_>>>()?;
                if limits.is_set() {
                    runs.iter_mut().for_each(|run| run.header.limits = *limits);
                }
                let runs = Summary::of_runs(&runs);
                let published = publish(&runs, out.as_deref().unwrap_or(own));
                gates.check(&runs).and(published)
            }
            Some(Command::Import { questions, answers, out }) => {
                let import = Import::read(questions, answers.as_deref())?;
                import.write(out)?;
                for (reason, count) in &import.skipped {
                    tracing::warn!("{count} questions are left out: {reason}");
                }
                let (tools, cases) = (import.tools.len(), import.cases.len());
                Ok(writeln!(io::stdout(), "{}: {tools} tools, {cases} cases", out.display())?)
            }
        }
    }

    fn measure(&self, config: &Config) -> Result<()> {
        let suite = self.suite(config)?;
        let has_arguments =
            suite.cases.iter().flat_map(|case| &case.expect).any(|call| call.arguments.is_some());
        let has_only_tools = !has_arguments && suite.cases.iter().any(|case| !case.expect.is_empty());
        let advice = "--min-right-calls needs cases with arguments; --min-accuracy judges tools alone";
        ensure!(self.gates.min_right_calls.is_none() || !has_only_tools, Usage(advice.into()));
        let design = self.design(config, &suite);
        // Several values of `--top-k` are a sweep of their own, and limit nothing else.
        let mut single = config.clone();
        single.top_k.truncate(usize::from(design.menu_sizes.is_empty()));
        let options = Options { max_tokens: self.max_tokens.get(), ..single.options()? };
        let rig = rig(config, options, !design.strategies.is_empty())?;
        let mut session = Session::open(rig, suite, design, self.warm, self.out.as_deref())?;
        if self.limits.is_set() {
            session.store.results.header.limits = self.limits;
            session.store.save_header()?;
        }
        let ran = session.run();
        let results = &session.store.results;
        let runs = Summary::of_runs(std::slice::from_ref(results));
        let published = publish(&runs, &results.folder);
        let folder = results.folder.display();
        ran.map_err(|error| anyhow!("{error:#}; the same command resumes it from {folder}"))?;
        self.gates.check(&runs).and(published)
    }

    fn suite(&self, config: &Config) -> Result<Suite> {
        let mut suite = match (&self.suite, &self.cases) {
            (Some(folder), cases) => Suite::load(folder, cases.as_deref())?,
            (None, Some(cases)) => {
                ensure!(!config.tools.is_empty(), Usage("--cases needs --tools PATH or --suite DIR".into()));
                Suite::with_cases(config.catalog()?, cases)?
            }
            (None, None) => {
                if !config.tools.is_empty() {
                    tracing::warn!("--tools needs --cases FILE, so the built-in example runs instead");
                }
                Suite::example()?
            }
        };
        if !self.decoys.is_empty() {
            suite.pad(&Catalog::load(&self.decoys)?)?;
        }
        Ok(suite)
    }

    fn design(&self, config: &Config, suite: &Suite) -> Design {
        let all = suite.catalog.len();
        if self.sizes.iter().any(|&size| size > all && size != usize::MAX) {
            tracing::warn!("the catalog has only {all} tools; --decoys PATH pads it");
        }
        let sizes =
            rising(list_or(self.sizes.clone(), DEFAULT_SIZES.into()).into_iter().map(|size| size.min(all)));
        let is_plain = self.retrieval_only || sizes == [all];
        let is_default = self.sizes.is_empty() && self.strategies.is_empty() && !self.retrieval_only;
        let menu_sizes = match config.top_k.len() {
            0 if is_default => DEFAULT_MENU_SIZES.into(),
            0 | 1 => Vec::new(),
            _ => config.top_k.iter().map(|k| k.get()).collect(),
        };
        let default_limit = if is_plain { suite.cases.len() } else { DEFAULT_CASES };
        Design {
            strategies: if self.retrieval_only { Vec::new() } else { self.strategies(config) },
            menu_sizes: rising(menu_sizes.into_iter().map(|k| k.min(sizes[sizes.len() - 1]))),
            sizes,
            limit: self.limit.map_or(default_limit, NonZeroUsize::get),
            catalogs: self.catalogs.map(NonZeroUsize::get),
            decoy_order: self.decoy_order,
            repeats: self.repeats.into(),
            needle: self.needle,
            seed: self.seed,
        }
    }

    /// Each once, in the order given. By default the configured strategy leads.
    fn strategies(&self, config: &Config) -> Vec<Arm> {
        let first = match config.strategy.unwrap_or_default() {
            Strategy::Auto => Arm::Auto,
            Strategy::Routed => Arm::Routed,
            Strategy::Menu => Arm::Menu,
            Strategy::Full => Arm::Full,
        };
        let default = vec![first, Arm::Auto, Arm::Routed, Arm::Menu, Arm::Full, Arm::Oracle];
        let mut strategies = list_or(self.strategies.clone(), default);
        if self.needle {
            strategies.push(Arm::Full);
        }
        let mut seen = std::collections::HashSet::new();
        strategies.retain(|&strategy| seen.insert(strategy));
        strategies
    }
}

fn rig(config: &Config, options: Options, needs_models: bool) -> Result<Rig> {
    ensure!(config.script.is_none(), Usage("bench measures real models, so it takes no --script".into()));
    let sizes =
        [("memory", config.memory), ("reserve", config.reserve), ("prefix_cache", config.prefix_cache)];
    let sizes = sizes.map(|(name, size)| (name.into(), size.map(|size| size.as_u64()).into()));
    let mut fallbacks = BTreeMap::new();
    let adapter = config.trained()?.map(|trained| ("adapter".into(), serde_json::json!(trained.checksums())));
    let methods = [
        ("rewrite", options.rewrites),
        ("sets", config.sets == Some(true)),
        ("recover", config.mcp.recovers()),
    ];
    Ok(Rig {
        recovers: config.mcp.recovers(),
        llms: if needs_models { llms(config, &mut fallbacks)? } else { Vec::new() },
        fallbacks,
        indexer: config.indexer()?,
        options,
        root: config.root(),
        thresholds: config.min_confidence.clone(),
        value_files: config.values.clone(),
        limits: sizes
            .into_iter()
            .chain([("ctx".into(), serde_json::json!(config.ctx))])
            .chain(adapter)
            .chain(
                methods.into_iter().filter(|(_, is_on)| *is_on).map(|(name, _)| (name.into(), true.into())),
            )
            .collect(),
    })
}

/// Every model is found and fitted into memory before the first one runs.
fn llms(
    config: &Config,
    fallbacks: &mut BTreeMap<String, FallbackSettings>,
) -> Result<Vec<(Llm, EngineSettings)>> {
    config.machine_warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    let device = config.select_device()?;
    let named = config.model.iter().map(|spec| Some(spec.as_str()));
    let mut llms = Vec::<(Llm, _)>::new();
    for spec in named.chain(config.model.is_empty().then_some(None)) {
        let mut llm = config.named_llm(spec, &device)?;
        if llms.iter().any(|(other, _)| other.name == llm.name) {
            llm.name = format!("{} ({})", llm.name, llms.len() + 1);
        }
        let (plan, fallback) = config.with_fallback(&llm, config.plan(&llm, device.clone())?)?;
        fallbacks.extend(fallback.map(|fallback| (llm.name.clone(), fallback)));
        // No prefix comes from disk, so cold is cold; and the cache may grow to hold all that is warmed.
        let mut engine = EngineSettings { prefix_disk_bytes: 0, ..plan.engine_settings() };
        if config.prefix_cache.is_none() {
            engine.prefix_cache_bytes += (plan.budget.bytes.saturating_sub(plan.total_bytes) / 2) as usize;
        }
        llms.push((llm, engine));
    }
    Ok(llms)
}

fn publish(runs: &[Summary], folder: &Path) -> Result<()> {
    report::write(runs, folder)?;
    let text = |brief: &report::Table| table(&brief.rows, brief.text_columns);
    let mut parts: Vec<_> = report::brief(runs).iter().map(text).collect();
    if let Some((legend, tables)) = report::case_by_case(runs) {
        parts.extend([legend].into_iter().chain(tables.iter().map(text)));
    }
    let sentences = [report::recommendation(runs), report::capacity(runs), report::cautions(runs)];
    parts.extend(sentences.map(|lines| lines.join("\n")));
    parts.retain(|part| !part.is_empty());
    parts.push(format!("Report: {}", folder.join("report.html").display()));
    Ok(writeln!(io::stdout(), "{}", printable(&parts.join("\n\n")))?)
}

fn rising(numbers: impl Iterator<Item = usize>) -> Vec<usize> {
    numbers.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

fn size(text: &str) -> Result<usize, &'static str> {
    match text.trim() {
        "all" => Ok(usize::MAX),
        number => number.parse().ok().filter(|&size| size > 0).ok_or("a size is a number from 1, or `all`"),
    }
}
