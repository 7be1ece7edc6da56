//! Reads the server lists of Claude Desktop, Cursor, VS Code and their kin.
//!
//! An entry that cannot be used costs only itself. No error quotes a value, since any may be a secret.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use reqwest::Url;
use reqwest::header::{HeaderName, HeaderValue};
use serde_json::Value;

use super::secrets::Secrets;
use super::variables::{Environment, Variables};
use crate::base::lenient::boolean;
use crate::base::paths::expand_home;
use crate::base::{document, http, text};

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_NAME_BYTES: usize = 128;
/// The last is VS Code's `settings.json`.
const LISTS: [&str; 3] = ["/mcpServers", "/servers", "/mcp/servers"];
const URL_KEYS: [&str; 3] = ["url", "serverUrl", "httpUrl"];
/// Folders whose parent is the workspace.
const EDITOR_FOLDERS: [&str; 2] = [".vscode", ".cursor"];

/// One configured server.
pub struct Entry {
    pub name: String,
    pub endpoint: Endpoint,
    pub secrets: Secrets,
}

pub enum Endpoint {
    Stdio(Program),
    Http { url: Url, headers: HashMap<HeaderName, HeaderValue> },
}

pub struct Program {
    pub command: String,
    pub arguments: Vec<String>,
    pub env: Vec<(String, String)>,
    pub folder: Option<PathBuf>,
}

/// The servers of `path` in its order. Those that are skipped are explained in `warnings`.
pub fn read(path: &Path, environment: Environment, warnings: &mut Vec<String>) -> Result<Vec<Entry>> {
    let source = document::strict_json(&document::read(path, MAX_FILE_BYTES)?);
    ensure!(!source.trim().is_empty(), "{} is empty", path.display());
    let document: Value =
        serde_json::from_str(&source).with_context(|| format!("{} is not valid JSON", path.display()))?;
    let lists: Vec<_> = LISTS.iter().filter_map(|list| document.pointer(list)?.as_object()).collect();
    ensure!(!lists.is_empty(), "{} has no object named `mcpServers` or `servers`", path.display());
    let inputs = document.get("inputs").unwrap_or(&document["mcp"]["inputs"]);
    let absolute = std::path::absolute(path)?;
    let folder = absolute.parent().unwrap_or(&absolute);
    let project = folder.parent().filter(|_| EDITOR_FOLDERS.iter().any(|name| folder.ends_with(name)));
    let mut entries = Vec::new();
    for (name, entry) in lists.into_iter().flatten() {
        let (workspace, own) = (project.unwrap_or(folder), entry["env"].as_object());
        let variables = Variables { environment, workspace, inputs, own, secrets: Secrets::default() };
        let read = |is_on: bool| is_on.then(|| Reader { entry, variables }.entry(name, project)).transpose();
        match is_enabled(entry).and_then(read) {
            Ok(entry) => entries.extend(entry),
            Err(error) => warnings.push(format!("{}: server {name:?} is skipped: {error:#}", path.display())),
        }
    }
    Ok(entries)
}

/// A switch that cannot be read is an error, so that a server which was meant to be off never starts.
fn is_enabled(entry: &Value) -> Result<bool> {
    let switch = |key: &str, default: bool| match &entry[key] {
        Value::Null => Ok(default),
        value => boolean(value.to_string().trim_matches('"'))
            .with_context(|| format!("`{key}` must be true or false")),
    };
    Ok(!switch("disabled", false)? && switch("enabled", true)?)
}

struct Reader<'a> {
    entry: &'a Value,
    variables: Variables<'a>,
}

impl Reader<'_> {
    fn entry(mut self, name: &str, project: Option<&Path>) -> Result<Entry> {
        ensure!(
            !name.trim().is_empty() && name.len() <= MAX_NAME_BYTES && !name.contains(char::is_control),
            "a name must be 1 to {MAX_NAME_BYTES} bytes of printable text"
        );
        ensure!(
            self.entry["type"] != "sse",
            "the old HTTP+SSE transport is not supported, only Streamable HTTP"
        );
        let url_key = URL_KEYS.into_iter().find(|key| !self.entry[key].is_null());
        let endpoint = match (self.field("command")?, url_key) {
            (Some(command), _) => Endpoint::Stdio(self.program(command, project)?),
            (None, Some(key)) => self.http(key)?,
            (None, None) => bail!("it needs a `command` or a `url`"),
        };
        Ok(Entry { name: name.into(), endpoint, secrets: self.variables.secrets })
    }

    fn program(&mut self, command: String, project: Option<&Path>) -> Result<Program> {
        let mut arguments: Vec<String> = match &self.entry["args"] {
            Value::Null => Vec::new(),
            Value::Array(items) => items.iter().map(|item| self.text("args", item)).collect::<Result<_>>()?,
            _ => bail!("`args` must be an array"),
        };
        let at_home = |path: &str| expand_home(path).to_string_lossy().into_owned();
        // An argument may be a path on another machine or in a container, or no path at all.
        for argument in
            arguments.iter_mut().filter(|path| path.starts_with("~/") && expand_home(path).exists())
        {
            *argument = at_home(argument);
        }
        self.variables.secrets.add_arguments(&arguments);
        let workspace = self.variables.workspace;
        let mut env = match self.field("envFile")? {
            Some(file) => env_file(&text::read_text(workspace.join(expand_home(file)), MAX_FILE_BYTES)?),
            None => Vec::new(),
        };
        env.iter().for_each(|(name, value)| self.variables.secrets.add(name, value));
        env.extend(self.pairs("env")?);
        let folder =
            self.field("cwd")?.map(|cwd| workspace.join(expand_home(cwd))).or(project.map(PathBuf::from));
        Ok(Program { command: at_home(&command), arguments, env, folder })
    }

    fn http(&mut self, key: &str) -> Result<Endpoint> {
        let url = http::parse_url(&self.field(key)?.unwrap_or_default())?;
        self.variables.secrets.add("url", url.as_str());
        let header = |(name, value): (String, String)| {
            let parsed = name.parse().ok().zip(HeaderValue::from_str(value.trim()).ok());
            parsed.with_context(|| format!("the header {name:?} has a character that HTTP does not allow"))
        };
        let headers = self.pairs("headers")?.into_iter().map(header).collect::<Result<_>>()?;
        Ok(Endpoint::Http { url, headers })
    }

    fn pairs(&mut self, key: &str) -> Result<Vec<(String, String)>> {
        let fields = &self.entry[key];
        ensure!(fields.is_object() || fields.is_null(), "`{key}` must be an object");
        let mut pairs = Vec::new();
        for (name, value) in fields.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            let value = self.text(key, value)?;
            self.variables.secrets.add(name, &value);
            pairs.push((name.clone(), value));
        }
        Ok(pairs)
    }

    fn field(&mut self, key: &str) -> Result<Option<String>> {
        let value = Some(&self.entry[key]).filter(|value| !value.is_null() && *value != "");
        value.map(|value| self.text(key, value)).transpose()
    }

    fn text(&mut self, key: &str, value: &Value) -> Result<String> {
        match value {
            Value::String(text) => self.variables.expand(text, key == "env"),
            Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
            _ => bail!("`{key}` must hold text"),
        }
    }
}

/// Reads lines of `NAME=value`, which may have quotes, comments and `export`.
fn env_file(source: &str) -> Vec<(String, String)> {
    let pair = |line: &str| {
        let (name, value) = line.trim_start_matches("export ").split_once('=')?;
        let value = value.trim();
        let quoted = ['"', '\''].into_iter().find_map(|quote| value.strip_prefix(quote)?.rsplit_once(quote));
        let value = quoted.or(value.split_once(" #")).map_or(value, |(value, _)| value);
        Some((name.trim().into(), if quoted.is_some() { value } else { value.trim() }.into()))
    };
    source.lines().map(str::trim).filter(|line| !line.starts_with('#')).filter_map(pair).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use serde_json::json;

    use super::*;

    struct Read {
        folder: tempfile::TempDir,
        entries: Result<Vec<Entry>>,
        warnings: Vec<String>,
    }

    fn read_as(name: &str, bytes: impl AsRef<[u8]>) -> Read {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, bytes).unwrap();
        std::fs::write(folder.path().join(".env"), "# a=b\r\nexport A='one # two'\r\nB = 2 # note\r\n")
            .unwrap();
        let environment = |name: &str| match name {
            "TOKEN" => Some("t-${env:OTHER}".into()),
            "SHORTLIST_INPUT_API_KEY" => Some("typed-in".into()),
            _ => None,
        };
        let mut warnings = Vec::new();
        Read { entries: read(&path, &environment, &mut warnings), folder, warnings }
    }

    fn program(entry: &Entry) -> &Program {
        let Endpoint::Stdio(program) = &entry.endpoint else { panic!("{} is no program", entry.name) };
        program
    }

    fn env(entry: &Entry) -> Vec<String> {
        program(entry).env.iter().map(|(name, value)| format!("{name}={value}")).collect()
    }

    #[test]
    fn claude_desktops_file_is_read_as_windows_saves_it() {
        let entry =
            json!({"command": "npx", "args": ["-p", 80, "${TOKEN}", "${X}"], "env": {"TOKEN": "${TOKEN}"}});
        let servers = json!({"mcpServers": {"remote": entry, "off": {"command": "x", "disabled": true}}});
        let saved = format!("\u{feff}{servers:#}").replace('\n', "\r\n");
        let bytes: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let entries = read_as("claude_desktop_config.json", bytes).entries.unwrap();
        assert_eq!(entries.len(), 1);
        assert_eq!(program(&entries[0]).arguments, ["-p", "80", "${TOKEN}", "${X}"]);
        assert_eq!(env(&entries[0]), ["TOKEN=t-${env:OTHER}"]);
    }

    #[test]
    fn cursors_urls_and_headers_take_the_environment() {
        let entry = json!({"url": "http://${HOST:-localhost}/mcp", "headers": {"X-Key": "${env:TOKEN}"}});
        let entries = read_as(".cursor/mcp.json", json!({"mcpServers": {"a": entry}}).to_string()).entries;
        let Endpoint::Http { url, headers } = &entries.unwrap()[0].endpoint else { panic!("not HTTP") };
        assert_eq!(url.as_str(), "http://localhost/mcp");
        assert_eq!(headers[&HeaderName::from_static("x-key")], "t-${env:OTHER}");
    }

    #[test]
    fn vs_codes_file_has_comments_inputs_and_a_workspace() {
        let source = r#"{ // Servers
            "inputs": [{"id": "api-key", "password": true}, {"id": "region", "default": "north"},],
            "servers": {"a": {"type": "stdio", "command": "run", "envFile": "${workspaceFolder}/.env", /* ! */
                "args": ["${workspaceFolder}//x", "${input:region}"], "env": {"C": "${input:api-key}"},},},
        } // End"#;
        let Read { folder, entries, .. } = read_as(".vscode/mcp.json", source);
        let entry = &entries.unwrap()[0];
        assert_eq!(program(entry).arguments, [format!("{}//x", folder.path().display()), "north".into()]);
        assert_eq!(program(entry).folder.as_deref(), Some(folder.path()));
        assert_eq!(env(entry), ["A=one # two", "B=2", "C=typed-in"]);
        assert_eq!(entry.secrets.message("typed-in"), "[hidden]");
    }

    #[test]
    fn a_switch_may_be_text_and_a_path_may_start_at_home() {
        let arguments = ["~/.", "~/not-on-this-machine", "~"];
        let servers = json!({"servers": {
            "a": {"command": "a", "disabled": "true"},
            "b": {"command": "b", "enabled": "False"},
            "c": {"command": "~/srv/start", "args": arguments, "cwd": "~/srv", "disabled": "false"},
        }});
        let read = read_as("a.json", format!("```json\n{servers}\n```\n"));
        let (entries, home) = (read.entries.unwrap(), std::env::home_dir().unwrap());
        assert_eq!((entries.len(), read.warnings.len()), (1, 0));
        let Program { command, arguments: given, folder, .. } = program(&entries[0]);
        assert_eq!((Path::new(command), folder), (&*home.join("srv/start"), &Some(home.join("srv"))));
        assert!(Path::new(&given[0]) == home && given[1..] == arguments[1..], "{given:?}");
    }

    #[test]
    fn a_bad_entry_costs_only_itself_and_is_not_quoted() {
        let cases = [
            (json!({"type": "sse", "url": "http://localhost/hush"}), "HTTP+SSE"),
            (json!({"url": "hush"}), "must start with http://"),
            (json!({"url": "http://localhost", "headers": {"A": "hush\nhush"}}), "the header \"A\""),
            (json!({"command": "a", "args": "hush"}), "`args` must be an array"),
            (json!({"command": "a", "env": {"A": ["hush"]}}), "`env` must hold text"),
            (json!({"command": "a", "env": {"A": "hush${env:UNSET}"}}), "UNSET is not set"),
            (json!({"command": "${input:my-key}"}), "set SHORTLIST_INPUT_MY_KEY"),
            (json!({"command": "a", "disabled": "hush"}), "`disabled` must be true or false"),
            (json!("hush"), "needs a `command` or a `url`"),
        ];
        for (bad, cause) in cases {
            let read =
                read_as("a.json", json!({"servers": {"bad": bad, "good": {"command": "a"}}}).to_string());
            assert_eq!(read.entries.unwrap()[0].name, "good");
            let warning = &read.warnings[0];
            assert!(warning.contains(cause) && !warning.contains("hush"), "{warning}");
        }
    }

    #[test]
    fn a_bad_file_is_named_with_its_fault() {
        let error = |source| format!("{:#}", read_as("a.json", source).entries.err().unwrap());
        assert!(
            error("// one\n{\"servers\" {}}").contains("a.json is not valid JSON: expected `:` at line 2")
        );
        assert!(error("[{\"name\": \"a tool\"}]").contains("no object named `mcpServers` or `servers`"));
    }

    proptest! {
        #![proptest_config(Config {
            cases: 64, rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..Config::default()
        })]

        #[test]
        fn an_argument_without_variables_arrives_unchanged(argument in r#"[a-zé/*,\]{}"\\ \n]{0,24}"#) {
            let source = json!({"mcpServers": {"a": {"command": "a", "args": [argument]}}}).to_string();
            let entries = read_as("a.json", source).entries.unwrap();
            prop_assert_eq!(&program(&entries[0]).arguments, &vec![argument]);
        }
    }
}
