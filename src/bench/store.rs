//! The folder of one run. Results are appended as they come, so a run can stop anywhere and go on later,
//! but only under the settings with which it began.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::limits::Limits;
use super::plan::Design;
use super::ranking::Ranked;
use super::trial::Trial;
use crate::base::digest::Digest;
use crate::base::paths::write_atomically;
use crate::base::settings::Usage;
use crate::machine::measure::Conditions;

/// The version of every file's format.
pub const VERSION: u64 = 1;
const HEADER: &str = "run.json";
const TRIALS: &str = "results.jsonl";
const RANKINGS: &str = "retrieval.jsonl";

/// All that could change a result.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub suite_sha256: String,
    /// Covers the examples, value lists, always-offered tools and confidence thresholds.
    pub policy_sha256: String,
    #[serde(flatten)]
    pub design: Design,
    pub embedder: String,
    pub dense_weight: Option<f32>,
    pub budget: Option<usize>,
    pub top_k: Option<usize>,
    pub max_tokens: usize,
    /// The largest catalog whose tools are warmed.
    pub warm: usize,
    /// The checksum of each model by its name. Empty in a run of retrieval alone.
    pub models: BTreeMap<String, String>,
    /// The machine, the engine's settings and the software's versions.
    pub platform: BTreeMap<String, Value>,
}

impl Settings {
    /// A short name that other settings do not share.
    pub fn fingerprint(&self) -> Result<String> {
        Ok(Digest::of([serde_json::to_vec(self)?]).to_string()[..8].into())
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Header {
    pub suite: String,
    pub suite_tools: usize,
    pub suite_cases: usize,
    /// The trials of each model, and the rankings, in a finished run.
    pub planned_trials: usize,
    pub planned_rankings: usize,
    pub settings: Settings,
    /// The last that were given. They are no settings, so a finished run can be held to others.
    #[serde(default)]
    pub limits: Limits,
    pub sittings: Vec<Sitting>,
    pub warm_ups: Vec<WarmUp>,
}

/// One stretch of work with one model. A resumed run has several.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sitting {
    pub started: String,
    pub before: Conditions,
    pub after: Option<Conditions>,
}

/// What it took to cache the prefix of each tool of one catalog.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WarmUp {
    pub model: String,
    pub catalog: usize,
    pub size: usize,
    pub ms: f64,
}

/// Everything in a run's folder.
#[derive(Default)]
pub struct Results {
    pub folder: PathBuf,
    pub header: Header,
    pub trials: Vec<Trial>,
    pub rankings: Vec<Ranked>,
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    version: u64,
    #[serde(flatten)]
    body: &'a T,
}

impl Results {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(HEADER);
        let bytes =
            fs::read(&path).with_context(|| format!("{} holds no run: {HEADER}", folder.display()))?;
        let header = parse(&bytes).with_context(|| path.display().to_string())?;
        let (trials, rankings) = (lines(&folder.join(TRIALS))?, lines(&folder.join(RANKINGS))?);
        Ok(Self { folder: folder.into(), header, trials, rankings })
    }
}

/// A run's folder, open for writing and locked against other processes.
pub struct Store {
    pub results: Results,
    trials: File,
    rankings: File,
}

impl Store {
    /// Starts a run in `folder`, or resumes the one that is there.
    pub fn open(folder: &Path, header: Header) -> Result<Self> {
        let name = folder.display();
        fs::create_dir_all(folder).with_context(|| format!("cannot create {name}"))?;
        let open = |file| {
            let opened = File::options().append(true).create(true).open(folder.join(file));
            opened.with_context(|| format!("cannot write {file} in {name}"))
        };
        let (trials, rankings) = (open(TRIALS)?, open(RANKINGS)?);
        if matches!(trials.try_lock(), Err(fs::TryLockError::WouldBlock)) {
            bail!("another run is writing to {name}");
        }
        let is_empty = trials.metadata()?.len() + rankings.metadata()?.len() == 0;
        let results = if is_empty {
            Results { folder: folder.into(), header, ..Results::default() }
        } else {
            let results = Results::read(folder)?;
            let changed = differences(&results.header.settings, &header.settings)?.join(", ");
            let advice = "choose another --out, or repeat those settings to resume it";
            ensure!(
                changed.is_empty(),
                Usage(format!("{name} holds a run with other settings ({changed}); {advice}"))
            );
            trials.set_len(whole_lines(&fs::read(folder.join(TRIALS))?).len() as u64)?;
            rankings.set_len(whole_lines(&fs::read(folder.join(RANKINGS))?).len() as u64)?;
            results
        };
        let store = Self { results, trials, rankings };
        store.save_header()?;
        Ok(store)
    }

    pub fn save_header(&self) -> Result<()> {
        let json = serde_json::to_vec_pretty(&Versioned { version: VERSION, body: &self.results.header })?;
        write_atomically(&self.results.folder.join(HEADER), &json)
    }

    pub fn add_trial(&mut self, trial: Trial) -> Result<()> {
        append(&mut self.trials, &trial).with_context(|| format!("cannot write {TRIALS}"))?;
        self.results.trials.push(trial);
        Ok(self.trials.sync_data()?)
    }

    pub fn add_ranking(&mut self, ranked: Ranked) -> Result<()> {
        append(&mut self.rankings, &ranked).with_context(|| format!("cannot write {RANKINGS}"))?;
        self.results.rankings.push(ranked);
        Ok(())
    }
}

fn append(file: &mut File, body: &impl Serialize) -> Result<()> {
    let line = serde_json::to_string(&Versioned { version: VERSION, body })? + "\n";
    Ok(file.write_all(line.as_bytes())?)
}

/// Leaves off a last line that a kill or a power cut tore.
fn whole_lines(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1)]
}

fn lines<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let lines = (1..).zip(whole_lines(&bytes).split(|&byte| byte == b'\n'));
    // A damaged line costs only itself, and a run that is resumed measures it again.
    let is_whole = |(number, line): &(usize, &[u8])| {
        let parsed = serde_json::from_slice::<Value>(line);
        parsed
            .inspect_err(|_| tracing::warn!("{}, line {number} is damaged, and is left out", path.display()))
            .is_ok()
    };
    (lines.filter(|(_, line)| !line.trim_ascii().is_empty()).filter(is_whole))
        .map(|(number, line)| parse(line).with_context(|| format!("{}, line {number}", path.display())))
        .collect()
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let value: Value = serde_json::from_slice(bytes)?;
    let version = value["version"].as_u64().context("it has no `version`")?;
    ensure!(version <= VERSION, "it has version {version}, and this shortlist reads up to {VERSION}");
    Ok(serde_json::from_value(value)?)
}

fn differences(old: &Settings, new: &Settings) -> Result<Vec<String>> {
    let flat = |settings: &Settings| -> Result<BTreeMap<String, Value>> {
        let mut fields: BTreeMap<_, _> = serde_json::from_value(serde_json::to_value(settings)?)?;
        fields.remove("platform");
        fields.extend(settings.platform.clone());
        Ok(fields)
    };
    let (old, new) = (flat(old)?, flat(new)?);
    let keys: std::collections::BTreeSet<_> = old.keys().chain(new.keys()).collect();
    let changed = keys.into_iter().filter(|&key| old.get(key) != new.get(key));
    Ok(changed.map(|key| format!("{key} was {}", old.get(key).unwrap_or(&Value::Null))).collect())
}

#[cfg(test)]
mod tests {
    use super::super::trial::Arm;
    use super::*;

    fn error(result: Result<Store>) -> String {
        format!("{:#}", result.err().unwrap())
    }

    #[test]
    fn a_damaged_or_torn_line_is_dropped_and_the_rest_is_kept() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Store::open(folder.path(), Header::default());
        let mut store = open().unwrap();
        store.trials.write_all(b"{\"ver\xff\xff\n").unwrap();
        store.add_trial(Trial::sample(Arm::Full, 5, 0, true)).unwrap();
        store.trials.write_all(br#"{"version":1,"mo"#).unwrap();
        assert!(error(open()).starts_with("another run is writing"));
        drop(store);
        open().unwrap().add_trial(Trial::sample(Arm::Full, 5, 1, true)).unwrap();
        let cases: Vec<_> = open().unwrap().results.trials.into_iter().map(|trial| trial.slot.case).collect();
        assert_eq!(cases, ["0", "1"]);
    }

    #[test]
    fn other_settings_and_newer_formats_are_refused() {
        let folder = tempfile::tempdir().unwrap();
        let mut header = Header::default();
        header.settings.platform.insert("power_mode".into(), "15W".into());
        Store::open(folder.path(), header).unwrap().add_trial(Trial::sample(Arm::Full, 5, 0, true)).unwrap();
        assert!(error(Store::open(folder.path(), Header::default())).contains("(power_mode was \"15W\")"));
        fs::write(folder.path().join(HEADER), r#"{"version": 2}"#).unwrap();
        assert!(error(Store::open(folder.path(), Header::default())).contains("has version 2"));
    }
}
