//! A server that runs as a child process, and the pipes to it.
//!
//! rmcp's own child transport answers a line of JSON logging with an error, and notices an exit only when
//! the last holder of the pipe goes. This one skips all noise in silence and watches the process itself.

use std::io;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use rmcp::RoleClient;
use rmcp::model::{ClientJsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use rmcp::transport::async_rw::AsyncRwTransport;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, Empty};
use tokio::process::{ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::file::Program;
use crate::base::sync::lock;
use crate::machine::scheduling::end_with_parent;

/// Lists the config files that the shortlists above this process have read.
pub const ANCESTORS: &str = "SHORTLIST_MCP_ANCESTORS";
/// What a program needs to run at all. Anything else must be in the entry's `env`.
const INHERITED: &str =
    "HOME LANG LC_ALL LOGNAME NODE_EXTRA_CA_CERTS PATH SHELL SSL_CERT_DIR SSL_CERT_FILE TERM TMPDIR TZ USER";
const MAX_LINE_BYTES: u64 = 16 << 20;
const STDERR_BYTES: usize = 8 << 10;
const STDERR_LINES: usize = 3;
/// The wait after closing stdin, and again after SIGTERM.
const EXIT_GRACE: Duration = Duration::from_secs(1);

/// The leader of a process group, which is killed whole when this is dropped.
pub struct Child {
    process: tokio::process::Child,
    group: libc::pid_t,
    stderr: Arc<Mutex<Vec<u8>>>,
    drain: JoinHandle<()>,
}

impl Child {
    /// Must run on a thread that lasts as long as the child is wanted: the kernel ties the two together.
    pub fn spawn(program: &Program) -> Result<(Self, Pipes)> {
        let mut command = Command::new(&program.command);
        command.args(&program.arguments).env_clear().process_group(0);
        command.envs(INHERITED.split(' ').filter_map(|name| Some((name, std::env::var_os(name)?))));
        command.envs(program.env.iter().cloned());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        if let Some(folder) = &program.folder {
            anyhow::ensure!(folder.is_dir(), "its folder {} does not exist", folder.display());
            command.current_dir(folder);
        }
        end_with_parent(command.as_std_mut());
        let mut process = command.spawn().with_context(|| format!("cannot run `{}`", program.command))?;
        let group = process.id().context("it exited at once")? as libc::pid_t;
        let pipes = (process.stdin.take(), process.stdout.take(), process.stderr.take());
        let (Some(stdin), Some(stdout), Some(errors)) = pipes else { unreachable!("all three are piped") };
        let stderr = Arc::default();
        let drain = tokio::spawn(drain(errors, Arc::clone(&stderr)));
        let pipes =
            Pipes { input: AsyncRwTransport::new(tokio::io::empty(), stdin), output: messages(stdout) };
        Ok((Self { process, group, stderr, drain }, pipes))
    }

    pub async fn exited(&mut self) {
        _ = self.process.wait().await;
    }

    /// Ends a child whose stdin is closed, by force if need be. Says how it ended if it failed by itself.
    pub async fn stop(mut self) -> Option<String> {
        let status = timeout(EXIT_GRACE, self.process.wait()).await.ok().and_then(Result::ok);
        self.signal(libc::SIGTERM);
        _ = timeout(EXIT_GRACE, self.process.wait()).await;
        // The pipe closes when the last process of the group is gone.
        _ = timeout(EXIT_GRACE, &mut self.drain).await;
        self.signal(libc::SIGKILL);
        _ = timeout(EXIT_GRACE, self.process.wait()).await;
        let failure = status.filter(|status| !status.success())?;
        Some(format!("it ended with {failure}{}", self.stderr_summary()))
    }

    fn stderr_summary(&self) -> String {
        let bytes = lock(&self.stderr);
        let text = String::from_utf8_lossy(&bytes);
        // A line that was cut may start within a secret, which would then not be recognised.
        let whole = text.lines().skip(usize::from(bytes.len() == STDERR_BYTES));
        // Indented lines are stack frames, which bury the cause.
        let lines: Vec<_> = whole.filter(|line| line.starts_with(|c: char| !c.is_whitespace())).collect();
        match &lines[lines.len().saturating_sub(STDERR_LINES)..] {
            [] => String::new(),
            last => format!(", after saying: {}", last.join(" | ")),
        }
    }

    fn signal(&self, signal: libc::c_int) {
        // SAFETY: kill takes no pointers, and the group is the one made for this child.
        unsafe { libc::kill(-self.group, signal) };
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.signal(libc::SIGKILL);
        self.drain.abort();
    }
}

/// Reads stderr so that the child never blocks on it, and keeps its end.
async fn drain(mut stderr: ChildStderr, tail: Arc<Mutex<Vec<u8>>>) {
    let mut buffer = vec![0; STDERR_BYTES];
    while let Ok(read @ 1..) = stderr.read(&mut buffer).await {
        let mut tail = lock(&tail);
        tail.extend(&buffer[..read]);
        let excess = tail.len().saturating_sub(STDERR_BYTES);
        tail.drain(..excess);
    }
}

pub struct Pipes {
    input: AsyncRwTransport<RoleClient, Empty, ChildStdin>,
    output: BoxStream<'static, ServerJsonRpcMessage>,
}

impl Transport<RoleClient> for Pipes {
    type Error = io::Error;

    fn send(&mut self, item: ClientJsonRpcMessage) -> impl Future<Output = io::Result<()>> + Send + 'static {
        self.input.send(item)
    }

    async fn receive(&mut self) -> Option<ServerJsonRpcMessage> {
        self.output.next().await
    }

    async fn close(&mut self) -> io::Result<()> {
        self.input.close().await
    }
}

/// The messages on stdout. A line over the limit ends them, so that no call waits for it in vain.
fn messages(stdout: ChildStdout) -> BoxStream<'static, ServerJsonRpcMessage> {
    let lines = stream::unfold(BufReader::new(stdout), async |mut reader| {
        let mut line = Vec::new();
        // A flood of noise must leave the thread to the other servers.
        tokio::task::consume_budget().await;
        (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await.ok()?;
        line.ends_with(b"\n").then_some((line, reader))
    });
    lines.flat_map(|line| stream::iter(parse(&line))).boxed()
}

fn parse(line: &[u8]) -> Vec<ServerJsonRpcMessage> {
    // A prompt or a byte order mark may come before a message on its line.
    let after_noise = || serde_json::from_slice(&line[line.iter().position(|&byte| byte == b'{')?..]).ok();
    let values = match serde_json::from_slice(line).ok().or_else(after_noise) {
        Some(Value::Array(batch)) => batch,
        other => other.into_iter().collect(),
    };
    values.into_iter().filter_map(|value| serde_json::from_value(value).ok()).collect()
}
