//! Runs the binary as a user would: in a folder of its own, with the real models and no settings.

use std::fs;
use std::io::{Seek, Write};
use std::process::Command;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

pub const ROBOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/robot/tools.json");

/// A working folder that is also `XDG_CONFIG_HOME` and `XDG_STATE_HOME`.
pub struct Home(TempDir);

/// What a command did.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Home {
    /// `tools.json` holds three small tools.
    pub fn new() -> Self {
        let home = Self(tempfile::tempdir().unwrap());
        let weather = json!({"properties": {"city": {"type": "string"}}, "required": ["city"]});
        let timer = json!({"properties": {"minutes": {"type": "integer"}}, "required": ["minutes"]});
        let tools = json!([
            {"name": "get_weather", "description": "Get the weather in a city.", "inputSchema": weather},
            {"name": "set_timer", "description": "Start a countdown timer.", "inputSchema": timer},
            {"name": "lock_door", "description": "Lock the front door."},
        ]);
        home.write("tools.json", tools.to_string());
        home
    }

    /// The same, with a script in place of the models. Its commands can neither find nor fetch any weights.
    pub fn scripted(rules: Value) -> Self {
        let home = Self::new();
        home.write("script.json", rules.to_string());
        home
    }

    /// Writes `judged.toml`, a manifest of the default model's weights with a judge and without its adapter.
    pub fn with_judged_model(self) -> Self {
        let mut manifest: toml::Table = include_str!("../../models/granite-4.0-350m.toml").parse().unwrap();
        manifest["llm"].as_table_mut().unwrap().remove("adapter");
        manifest["llm"].as_table_mut().unwrap().insert("judge".into(), "judge.json".into());
        self.write("judged.toml", manifest.to_string());
        self.write("judge.json", include_bytes!("../fixtures/judge.json"));
        self.write(
            "granite-4.0-350m.imatrix.gguf",
            include_bytes!("../../models/granite-4.0-350m.imatrix.gguf"),
        );
        self
    }

    /// Writes `old.toml`, a manifest of the default model whose adapter names no format, as those of format 1 do.
    pub fn with_format_1_adapter(self) -> Self {
        let mut weights = include_bytes!("../../models/granite-4.0-350m.router.gguf").to_vec();
        let key = b"shortlist.dialect";
        let at = weights.windows(key.len()).position(|bytes| bytes == key).unwrap();
        weights[at] = b'_';
        let mut manifest: toml::Table = include_str!("../../models/granite-4.0-350m.toml").parse().unwrap();
        manifest["llm"]["adapter"]["sha256"] = sha256(&weights).into();
        self.write("old.toml", manifest.to_string());
        self.write("granite-4.0-350m.router.gguf", weights);
        self.with_judged_model()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// The binary, with `flags` split at spaces.
    pub fn command(&self, flags: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shortlist"));
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("SHORTLIST_")) {
            command.env_remove(name);
        }
        let folder = self.0.path();
        command.current_dir(folder).env("XDG_CONFIG_HOME", folder).env("XDG_STATE_HOME", folder);
        // The cache folder is the user's, for its models. Prefixes from there would make a cold start warm.
        command.env("SHORTLIST_PREFIX_DISK", "0").args(flags.split_whitespace());
        // On a GPU the default would fetch a larger model, which would then write the replies.
        command.envs(cfg!(feature = "cuda").then_some(("SHORTLIST_FALLBACK", "none")));
        if folder.join("script.json").exists() {
            command.args(["--script", "script.json"]).env("XDG_CACHE_HOME", folder.join("cache"));
            command.env("HF_HOME", folder.join("cache")).env("HF_HUB_OFFLINE", "1");
        }
        command
    }

    pub fn run(&self, flags: &str, stdin: impl AsRef<[u8]>) -> Ran {
        run(&mut self.command(flags), stdin)
    }
}

pub fn run(command: &mut Command, stdin: impl AsRef<[u8]>) -> Ran {
    let mut input = tempfile::tempfile().unwrap();
    input.write_all(stdin.as_ref()).and_then(|()| input.rewind()).unwrap();
    let output = command.stdin(input).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    let code = output.status.code().unwrap_or_else(|| panic!("{output:?}"));
    Ran { code, stdout: text(output.stdout), stderr: text(output.stderr) }
}

impl Ran {
    /// The `N` lines of JSON of a command that exited with `code`.
    #[track_caller]
    pub fn json<const N: usize>(&self, code: i32) -> [Value; N] {
        assert_eq!(self.code, code, "{self:?}");
        let lines: Vec<Value> = self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        lines.try_into().unwrap_or_else(|_| panic!("not {N} lines: {self:?}"))
    }

    /// The command exited with `code`, printed no result, and named `cause`.
    #[track_caller]
    pub fn assert_refused(&self, code: i32, cause: &str) {
        assert!(self.code == code && self.stdout.is_empty() && self.stderr.contains(cause), "{self:?}");
    }
}

/// The message of an `{"error": {"message"}}`.
#[track_caller]
pub fn error_message(result: &Value) -> &str {
    result["error"]["message"].as_str().unwrap_or_else(|| panic!("not an error: {result}"))
}

pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}
