//! The daemon's own settings: flags of `serve`, and the `[serve]` table of the config file.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use serde::Deserialize;

use crate::base::paths;
use crate::base::settings::{Usage, list_or, one_or_many};
use crate::policy::Phrase;

const DEFAULT_PORT: u16 = 8080;
const DEFAULT_QUEUE: usize = 32;
const MAX_QUEUE: usize = 200;
const DEFAULT_TIMEOUT_SECONDS: f64 = 300.0;
const MAX_TIMEOUT_SECONDS: f64 = 86_400.0;
const DEFAULT_LOG_SIZE: ByteSize = ByteSize::mib(64);
const MIN_LOG_SIZE: ByteSize = ByteSize::kib(64);

#[derive(Clone, Debug, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServeSettings {
    /// The address and port; port 0 takes a free one [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDRESS", env = "SHORTLIST_LISTEN")]
    listen: Option<String>,
    /// A file that holds the key which clients must send as a bearer token
    #[arg(long, value_name = "FILE", env = "SHORTLIST_API_KEY_FILE")]
    pub api_key_file: Option<PathBuf>,
    /// Listen beyond loopback without a key, for clients that cannot send one
    #[arg(long, env = "SHORTLIST_ALLOW_ANONYMOUS", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    allow_anonymous: Option<bool>,
    /// A further name under which clients reach this machine; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',', env = "SHORTLIST_ALLOW_HOST")]
    #[serde(deserialize_with = "one_or_many")]
    pub allow_host: Vec<String>,
    /// A web origin whose pages may call the daemon, such as http://localhost:3000; may be repeated
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', env = "SHORTLIST_ALLOW_ORIGIN")]
    #[serde(deserialize_with = "one_or_many")]
    pub allow_origin: Vec<String>,
    /// The most chat requests in progress or waiting [default: 32]
    #[arg(long, value_name = "N", env = "SHORTLIST_QUEUE")]
    queue: Option<NonZeroUsize>,
    /// The time that a request may take, its indexing and waiting included [default: 300]
    #[arg(long, value_name = "SECONDS", env = "SHORTLIST_TIMEOUT")]
    timeout: Option<f64>,
    /// The share of requests, from 0 to 1, to rerun with the full list while idle [default: 0]
    #[arg(long, value_name = "SHARE", env = "SHORTLIST_COMPARE_RATE")]
    compare_rate: Option<f64>,
    /// Prepare the tools' prefixes while idle [default: true]
    #[arg(long, env = "SHORTLIST_WARM_UP", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    warm_up: Option<bool>,
    /// The log of records [default: shortlist/log.sqlite under XDG_STATE_HOME]
    #[arg(long, value_name = "FILE", env = "SHORTLIST_LOG")]
    pub(super) log: Option<PathBuf>,
    /// The size beyond which the oldest records go; 0 keeps no log [default: 64MiB]
    #[arg(long, value_name = "SIZE", env = "SHORTLIST_LOG_SIZE")]
    log_size: Option<ByteSize>,
    /// Also log the text of requests and replies, the calls' arguments and the requests' tools
    #[arg(long, env = "SHORTLIST_LOG_TEXT", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    log_text: Option<bool>,
    #[arg(skip)]
    pub phrases: Vec<Phrase>,
}

impl ServeSettings {
    /// Fills what the flags and the environment left open from the config file's table, and checks the whole.
    pub fn over(self, file: Self) -> Result<Self> {
        let settings = Self {
            listen: self.listen.or(file.listen),
            api_key_file: self.api_key_file.or(file.api_key_file),
            allow_anonymous: self.allow_anonymous.or(file.allow_anonymous),
            allow_host: list_or(self.allow_host, file.allow_host),
            allow_origin: list_or(self.allow_origin, file.allow_origin),
            queue: self.queue.or(file.queue),
            timeout: self.timeout.or(file.timeout),
            compare_rate: self.compare_rate.or(file.compare_rate),
            warm_up: self.warm_up.or(file.warm_up),
            log: self.log.or(file.log),
            log_size: self.log_size.or(file.log_size),
            log_text: self.log_text.or(file.log_text),
            phrases: file.phrases,
        };
        settings.check().map_err(|error| Usage(format!("{error:#}")))?;
        Ok(settings)
    }

    fn check(&self) -> Result<()> {
        let address = self.address()?;
        ensure!(
            address.ip().to_canonical().is_loopback()
                || self.api_key_file.is_some()
                || self.allow_anonymous == Some(true),
            "other machines can reach {address}: add --api-key-file, or --allow-anonymous to let them all in"
        );
        ensure!(self.queue() <= MAX_QUEUE, "--queue must be at most {MAX_QUEUE}");
        ensure!(
            self.timeout.is_none_or(|seconds| seconds > 0.0 && seconds <= MAX_TIMEOUT_SECONDS),
            "--timeout must be above 0 and at most {MAX_TIMEOUT_SECONDS} seconds"
        );
        ensure!((0.0..=1.0).contains(&self.compare_rate()), "--compare-rate must be from 0 to 1");
        ensure!(
            self.log_bytes() == 0 || self.log_bytes() >= MIN_LOG_SIZE.as_u64(),
            "--log-size must be 0 or at least {MIN_LOG_SIZE}"
        );
        for origin in &self.allow_origin {
            ensure!(origin.contains("://"), "--allow-origin {origin} needs a scheme, as in http://{origin}");
        }
        Ok(())
    }

    pub fn address(&self) -> Result<SocketAddr> {
        let Some(listen) = &self.listen else { return Ok((Ipv4Addr::LOCALHOST, DEFAULT_PORT).into()) };
        // Where a name has both kinds of address, every client can reach the IPv4 one.
        let found = listen.to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
        found.with_context(|| format!("--listen {listen} is not an address and port, such as 127.0.0.1:8080"))
    }

    pub fn queue(&self) -> usize {
        self.queue.map_or(DEFAULT_QUEUE, NonZeroUsize::get)
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs_f64(self.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS))
    }

    pub fn compare_rate(&self) -> f64 {
        self.compare_rate.unwrap_or(0.0)
    }

    pub fn warms_up(&self) -> bool {
        self.warm_up.unwrap_or(true)
    }

    pub fn log_path(&self) -> PathBuf {
        self.log.clone().unwrap_or_else(|| paths::state_dir().join("log.sqlite"))
    }

    pub fn log_bytes(&self) -> u64 {
        self.log_size.unwrap_or(DEFAULT_LOG_SIZE).as_u64()
    }

    pub fn logs_text(&self) -> bool {
        self.log_text.unwrap_or(false)
    }
}
