//! The HTTP client for servers that the user names: MCP servers and an upstream model.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::{Client, Url, redirect};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 4;

/// Parses an `http` or `https` address. The error never quotes it, since it may hold a password.
pub fn parse_url(text: &str) -> Result<Url> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.context("the URL must start with http:// or https:// and name a host")?;
    ensure!(url.has_host(), "the URL names no host");
    Ok(url)
}

/// A client that follows redirects only within the origin of `url`, so that its headers go nowhere else.
pub fn client(url: &Url) -> Result<Client> {
    // This fails only if a provider is installed already.
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, but needs no CMake in a cross build"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let origin = url.origin();
    let redirects = redirect::Policy::custom(move |attempt| {
        let follows = attempt.url().origin() == origin && attempt.previous().len() <= MAX_REDIRECTS;
        if follows { attempt.follow() } else { attempt.stop() }
    });
    // A request that meets a stale connection may or may not have arrived, so connections are not kept.
    let mut builder =
        Client::builder().redirect(redirects).connect_timeout(CONNECT_TIMEOUT).pool_max_idle_per_host(0);
    if is_loopback(url) {
        builder = builder.no_proxy();
    }
    builder.build().context("cannot set up an HTTP client")
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}
