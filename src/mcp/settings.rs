//! The flags about MCP servers and running their tools, which are also the config file's `[mcp]` section.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use serde::Deserialize;

use crate::base::settings::{list_or, one_or_many};
use crate::catalog::Tool;
use crate::policy::Pattern;

#[derive(Clone, Debug, Default, clap::Args, Deserialize)]
#[group(id = "mcp_settings")]
#[command(next_help_heading = "MCP options")]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// A file of MCP servers, as Claude Desktop, Cursor or VS Code writes it; may be repeated
    #[arg(long = "mcp", global = true, value_name = "FILE", env = "SHORTLIST_MCP")]
    #[serde(deserialize_with = "one_or_many")]
    pub files: Vec<PathBuf>,
    /// Run the model's calls on the MCP servers, and answer from their results [default: false]
    #[arg(long, global = true, value_name = "BOOL", env = "SHORTLIST_EXECUTE")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    execute: Option<bool>,
    /// Tools that may run unattended, as TOOL or SERVER/TOOL with * for any text; may be repeated
    #[arg(long, global = true, value_name = "RULE", value_delimiter = ',', env = "SHORTLIST_ALLOW")]
    #[serde(deserialize_with = "one_or_many")]
    pub allow: Vec<Rule>,
    /// With --execute, when a lookup fails, try the next-best tool that is allowed and marked read-only [default: false]
    #[arg(long, global = true, value_name = "BOOL", env = "SHORTLIST_RECOVER")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    recover: Option<bool>,
    /// The most rounds of calls in one request [default: 5]
    #[arg(long, global = true, value_name = "N", env = "SHORTLIST_MAX_STEPS")]
    max_steps: Option<NonZeroU32>,
    /// How much of a result the model reads [default: 4KiB]
    #[arg(long, global = true, value_name = "SIZE", env = "SHORTLIST_MAX_RESULT")]
    max_result: Option<ByteSize>,
    /// How long one request may go on running calls [default: 120]
    #[arg(long, global = true, value_name = "SECONDS", env = "SHORTLIST_EXECUTE_TIMEOUT")]
    execute_timeout: Option<NonZeroU32>,
    /// How long one call may take [default: 60]
    #[arg(long, global = true, value_name = "SECONDS", env = "SHORTLIST_CALL_TIMEOUT")]
    call_timeout: Option<NonZeroU32>,
    /// How long a server may take to start and list its tools [default: 30]
    #[arg(long, global = true, value_name = "SECONDS", env = "SHORTLIST_START_TIMEOUT")]
    start_timeout: Option<NonZeroU32>,
    /// Seconds between health checks.
    #[arg(skip)]
    probe_interval: Option<NonZeroU32>,
}

/// One `--allow` rule. An empty one allows nothing, yet counts as a rule having been given.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "String")]
pub struct Rule(Pattern);

impl From<String> for Rule {
    fn from(text: String) -> Self {
        Self(Pattern::new(&text))
    }
}

impl Settings {
    /// Fills what is open from the config file's section.
    pub fn over(self, file: Self) -> Self {
        Self {
            files: list_or(self.files, file.files),
            execute: self.execute.or(file.execute),
            allow: list_or(self.allow, file.allow),
            recover: self.recover.or(file.recover),
            max_steps: self.max_steps.or(file.max_steps),
            max_result: self.max_result.or(file.max_result),
            execute_timeout: self.execute_timeout.or(file.execute_timeout),
            call_timeout: self.call_timeout.or(file.call_timeout),
            start_timeout: self.start_timeout.or(file.start_timeout),
            probe_interval: file.probe_interval,
        }
    }

    pub fn check(&self) -> Result<()> {
        ensure!(!self.executes() || !self.files.is_empty(), "--execute needs servers; add --mcp FILE");
        ensure!(self.max_result_bytes() > 0, "--max-result must be over 0");
        Ok(())
    }

    pub fn executes(&self) -> bool {
        self.execute.unwrap_or_default()
    }

    pub fn recovers(&self) -> bool {
        self.recover.unwrap_or_default()
    }

    /// Whether a rule names `tool`. What its server says about it plays no part.
    pub fn allows(&self, tool: &Tool) -> bool {
        self.allow.iter().any(|Rule(pattern)| pattern.matches_strictly(tool))
    }

    /// A warning for each rule that allows none of `tools`, and so is most likely a mistake.
    pub(super) fn rule_warnings(&self, tools: &[Arc<Tool>]) -> Vec<String> {
        let patterns = self.allow.iter().map(|Rule(pattern)| pattern);
        let unused = patterns.filter(|pattern| !tools.iter().any(|tool| pattern.matches_strictly(tool)));
        let warning = |pattern: &Pattern| {
            let rule = pattern.as_str();
            let cure = match tools.iter().any(|tool| pattern.is_server_of(tool)) {
                true => format!("to allow every tool of that server, write \"{rule}/*\""),
                false => "a rule is TOOL or SERVER/TOOL".into(),
            };
            format!("--allow {rule:?} names no tool; {cure}")
        };
        unused.map(warning).collect()
    }

    pub fn max_steps(&self) -> usize {
        self.max_steps.map_or(5, NonZeroU32::get) as usize
    }

    pub fn max_result_bytes(&self) -> usize {
        self.max_result.unwrap_or(ByteSize::kib(4)).as_u64() as usize
    }

    pub fn execute_timeout(&self) -> Duration {
        seconds(self.execute_timeout, 120)
    }

    pub(super) fn call_timeout(&self) -> Duration {
        seconds(self.call_timeout, 60)
    }

    pub(super) fn start_timeout(&self) -> Duration {
        seconds(self.start_timeout, 30)
    }

    pub(super) fn probe_interval(&self) -> Duration {
        seconds(self.probe_interval, 60)
    }
}

fn seconds(given: Option<NonZeroU32>, default: u32) -> Duration {
    Duration::from_secs(given.map_or(default, NonZeroU32::get).into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn allowing(rules: &[&str]) -> Settings {
        toml::from_str(&format!("allow = {rules:?}")).unwrap()
    }

    #[test]
    fn a_rule_names_tools_by_server_and_name() {
        let cases = [
            ("files/read_*", Some("files"), "read_file", true),
            ("files/read_*", Some("files"), "write_file", false),
            ("files/read_*", Some("files"), "Read_file", false),
            ("files/*", Some("other"), "files/read", false),
            ("*/read", Some("other"), "wipe/read", false),
            ("io.example/files/read", Some("io.example/files"), "read", true),
            (" read ", Some("any"), "read", true),
            ("read", Some("any"), "read_all", false),
            ("", Some("any"), "read", false),
            ("*", None, "read", false),
        ];
        for (rule, server, name, expected) in cases {
            let tool = Tool::from_value(&json!({"name": name, "server": server})).unwrap();
            assert_eq!(allowing(&[rule]).allows(&tool), expected, "{rule:?} on {tool}");
        }
    }

    #[test]
    fn a_servers_name_allows_nothing_and_the_warning_gives_the_cure() {
        let tool = Arc::new(Tool::from_value(&json!({"name": "drop", "server": "db"})).unwrap());
        assert!(!allowing(&["db"]).allows(&tool));
        assert_eq!(
            allowing(&["db", "db/*", "dorp"]).rule_warnings(&[tool]),
            [
                r#"--allow "db" names no tool; to allow every tool of that server, write "db/*""#,
                r#"--allow "dorp" names no tool; a rule is TOOL or SERVER/TOOL"#,
            ]
        );
    }
}
