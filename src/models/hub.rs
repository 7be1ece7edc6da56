//! Downloads a manifest's files into the Hugging Face cache, which other programs share.
//!
//! A file gets its real name only after its checksum matched. hf-hub supplies the client, addresses and
//! cache layout. The transfer is ours, because hf-hub's has no timeout or checksum, gives up on a lock after
//! five seconds, and needs headers that mirrors leave out.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, anyhow, ensure};
use hf_hub::api::tokio::{Api, ApiBuilder};
use hf_hub::{Cache, Repo, RepoType};
use hf_hub_tls::{Response, StatusCode};
use indicatif::{DecimalBytes, ProgressBar};
use tokio::time::{sleep, timeout};
use tracing::info;

use super::manifest::{Manifest, PinnedFile};
use super::store;
use crate::base::paths;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A transfer is given up after this many tries in a row that bring nothing new.
const MAX_FAILED_TRIES: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// The hub counts requests in windows of five minutes.
const MAX_RATE_LIMIT_WAIT: Duration = Duration::from_secs(300);

/// A model hub and the local cache of it.
pub struct Hub {
    endpoint: String,
    token: Option<String>,
    offline: bool,
    stall_timeout: Duration,
    cache: Cache,
    checksum_cache: PathBuf,
}

/// Why one request ended early.
enum Failure {
    /// The network or the hub faltered, and another try may work.
    Transient(anyhow::Error),
    /// The hub's rate limit is reached, and it may have said for how long.
    RateLimited(Option<Duration>),
    Permanent(anyhow::Error),
}

impl Hub {
    /// Reads the variables that Hugging Face's own clients read.
    pub fn from_env() -> Self {
        let variable = |name| env::var(name).ok().map(|v| v.trim().to_owned()).filter(|v| !v.is_empty());
        let folder = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let home = folder("HF_HOME").unwrap_or_else(|| paths::cache_dir().with_file_name("huggingface"));
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|v| v.parse().ok()).filter(|&s| s > 0);
        let endpoint = variable("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.into());
        Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            token: variable("HF_TOKEN").or_else(|| Cache::new(home.join("hub")).token()),
            offline: variable("HF_HUB_OFFLINE")
                .is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str())),
            stall_timeout: seconds.map_or(DEFAULT_STALL_TIMEOUT, Duration::from_secs),
            cache: Cache::new(folder("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub"))),
            checksum_cache: store::checksum_cache(),
        }
    }

    /// Where the manifest's files lie once fetched.
    pub fn folder(&self, manifest: &Manifest) -> PathBuf {
        self.cache.repo(repo(manifest)).pointer_path(&manifest.revision)
    }

    /// Whether `file` is in the cache with the pinned content, whichever program put it there.
    pub fn has(&self, manifest: &Manifest, file: &str) -> bool {
        store::cached_sha256(&self.folder(manifest).join(file), &self.checksum_cache)
            .is_ok_and(|found| found == manifest.files[file].sha256)
    }

    /// Downloads those of the manifest's files that are missing or damaged.
    pub fn fetch(&self, manifest: &Manifest) -> Result<()> {
        let missing =
            || manifest.files.iter().filter(|(file, _)| !self.has(manifest, file)).collect::<Vec<_>>();
        let folder = self.folder(manifest);
        let Some((first, _)) = missing().first().copied() else { return Ok(()) };
        ensure!(!self.offline, "HF_HUB_OFFLINE is set, and {} has no sound {first}", folder.display());
        let _lock = store::lock(&folder, &manifest.name)?;
        // Whoever held the lock may have done the work.
        let missing = missing();
        if missing.is_empty() {
            return Ok(());
        }
        let left =
            |(file, pin): &(&String, &PinnedFile)| pin.size.saturating_sub(size(&partial(&folder, file)));
        let bytes = missing.iter().map(left).fold(0, u64::saturating_add);
        store::require_space(&folder, bytes)?;
        let Manifest { name, license, repository, .. } = manifest;
        info!("Downloading {name} ({}, {license}) from {repository}", DecimalBytes(bytes));
        let download_all = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let api = ApiBuilder::from_cache(self.cache.clone())
                .with_endpoint(self.endpoint.clone())
                .with_token(self.token.clone())
                .build()
                .context("cannot set up the hub's client; check HF_TOKEN and the system's certificates")?;
            let done = missing
                .iter()
                .try_for_each(|(file, _)| runtime.block_on(self.download(&api, manifest, file)));
            // Dropping the runtime would wait for a name lookup that hangs.
            runtime.shutdown_background();
            done
        };
        // A thread of its own, since the caller may already be inside a runtime.
        thread::scope(|scope| scope.spawn(download_all).join())
            .unwrap_or_else(|p| std::panic::resume_unwind(p))
    }

    async fn download(&self, api: &Api, manifest: &Manifest, file: &str) -> Result<()> {
        let (folder, pin) = (self.folder(manifest), &manifest.files[file]);
        let transfer = Transfer {
            hub: self,
            api,
            url: api.repo(repo(manifest)).url(file),
            partial: partial(&folder, file),
            size: pin.size,
            bar: store::progress(file, pin.size),
        };
        loop {
            let resumed = size(&transfer.partial) > 0;
            transfer.complete().await.with_context(|| format!("cannot download {file}"))?;
            let found = store::sha256(&transfer.partial)?;
            if found == pin.sha256 {
                store::publish(&transfer.partial, &folder.join(file))?;
                // Notes the checksum now, so that the first start need not compute it.
                return store::cached_sha256(&folder.join(file), &self.checksum_cache).map(drop);
            }
            fs::remove_file(&transfer.partial)?;
            // What an earlier run left may be the fault, so that case gets one try from the start.
            ensure!(
                resumed,
                "{file} arrived with SHA-256 {found}, not the pinned {}, and was discarded",
                pin.sha256
            );
        }
    }
}

/// One file on its way from `url` to `partial`.
struct Transfer<'a> {
    hub: &'a Hub,
    api: &'a Api,
    url: String,
    partial: PathBuf,
    size: u64,
    bar: ProgressBar,
}

impl Transfer<'_> {
    /// Requests the rest of the file until it is all there or the tries stop bringing anything.
    async fn complete(&self) -> Result<()> {
        let (mut most, mut failed_tries) = (size(&self.partial), 0);
        while size(&self.partial) < self.size {
            let error = match self.request_rest().await {
                Err(Failure::RateLimited(wait)) => {
                    failed_tries += 1;
                    wait_out_rate_limit(wait, failed_tries).await?;
                    continue;
                }
                Ok(()) if size(&self.partial) >= self.size => break,
                Ok(()) => anyhow!("the hub sent {} of {} bytes", size(&self.partial), self.size),
                Err(Failure::Transient(error)) => error,
                Err(Failure::Permanent(error)) => return Err(error),
            };
            failed_tries = if size(&self.partial) > most { 0 } else { failed_tries + 1 };
            most = most.max(size(&self.partial));
            ensure!(
                failed_tries < MAX_FAILED_TRIES,
                "the hub is out of reach ({error:#}). Check the network, HTTPS_PROXY and HF_ENDPOINT; \
                 the next pull resumes where this one stopped"
            );
            sleep(RETRY_PAUSE * failed_tries).await;
        }
        Ok(())
    }

    async fn request_rest(&self) -> Result<(), Failure> {
        let mut have = size(&self.partial);
        let request = self.api.client().get(&self.url).header("range", format!("bytes={have}-"));
        let mut response = self.unless_stalled(request.send()).await?;
        check_status(&response)?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            have = 0;
        }
        let cannot_write = || format!("cannot write {}", self.partial.display());
        let unwritable = |error| Failure::Permanent(anyhow::Error::new(error).context(cannot_write()));
        let mut file = File::options().create(true).append(true).open(&self.partial).map_err(unwritable)?;
        file.set_len(have).map_err(unwritable)?;
        self.bar.set_position(have);
        self.bar.reset_eta();
        // Stopping once past the pinned size keeps an endless reply from filling the disk.
        while have <= self.size
            && let Some(chunk) = self.unless_stalled(response.chunk()).await?
        {
            file.write_all(&chunk).map_err(unwritable)?;
            have += chunk.len() as u64;
            self.bar.set_position(have);
        }
        Ok(())
    }

    async fn unless_stalled<T>(
        &self,
        step: impl Future<Output = hf_hub_tls::Result<T>>,
    ) -> Result<T, Failure> {
        let limit = self.hub.stall_timeout;
        match timeout(limit, step).await {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(error)) if error.is_builder() => {
                Err(Failure::Permanent(anyhow!("HF_ENDPOINT must be an address such as {DEFAULT_ENDPOINT}")))
            }
            Ok(Err(error)) => Err(Failure::Transient(error.into())),
            Err(_) => Err(Failure::Transient(anyhow!("it sent nothing for {limit:?}"))),
        }
    }
}

async fn wait_out_rate_limit(wait: Option<Duration>, failed_tries: u32) -> Result<()> {
    let when = wait.map_or("a few minutes".into(), |wait| format!("{} s", wait.as_secs()));
    ensure!(
        failed_tries < MAX_FAILED_TRIES && wait.is_none_or(|wait| wait <= MAX_RATE_LIMIT_WAIT),
        "the hub's rate limit is reached. Try again in {when}, or set HF_TOKEN, which has a limit of its own; \
         the next pull resumes where this one stopped"
    );
    if wait.is_some() {
        info!("The hub's rate limit is reached; waiting {when}, as it asks");
    }
    // The hub rounds its time down to whole seconds.
    sleep(wait.map_or(RETRY_PAUSE * failed_tries, |wait| wait + Duration::from_secs(1))).await;
    Ok(())
}

/// The hub writes `RateLimit: "resolvers";r=0;t=55`, and a mirror may write `Retry-After: 55`.
fn rate_limit_wait(response: &Response) -> Option<Duration> {
    let header = |name| response.headers().get(name)?.to_str().ok();
    let reset = header("ratelimit")
        .and_then(|limit| limit.split([';', ',']).find_map(|part| part.trim().strip_prefix("t=")));
    reset.or(header("retry-after"))?.trim().parse().ok().map(Duration::from_secs)
}

fn check_status(response: &Response) -> Result<(), Failure> {
    let status = response.status();
    let permanent = |advice| Err(Failure::Permanent(anyhow!("the hub answered {status}; {advice}")));
    match status.as_u16() {
        200 | 206 => Ok(()),
        429 => Err(Failure::RateLimited(rate_limit_wait(response))),
        408 | 500.. => Err(Failure::Transient(anyhow!("it answered {status}"))),
        401 | 403 => permanent("check HF_TOKEN, and that this network allows the model"),
        _ => permanent("check that HF_ENDPOINT has this model at the pinned revision"),
    }
}

fn repo(manifest: &Manifest) -> Repo {
    Repo::with_revision(manifest.repository.clone(), RepoType::Model, manifest.revision.clone())
}

fn partial(folder: &Path, file: &str) -> PathBuf {
    folder.join(format!(".{file}.partial"))
}

fn size(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.len())
}
