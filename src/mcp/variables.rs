//! The `${...}` variables of Cursor, VS Code and Claude Code.

use std::env;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use super::secrets::Secrets;

pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// What the variables of one server's entry stand for.
pub struct Variables<'a> {
    pub environment: Environment<'a>,
    pub workspace: &'a Path,
    /// The file's `inputs`.
    pub inputs: &'a Value,
    /// The entry's `env`. The server expands these itself.
    pub own: Option<&'a Map<String, Value>>,
    /// Gains each value that is looked up.
    pub secrets: Secrets,
}

impl Variables<'_> {
    /// Values are not expanded in turn, and an unknown variable stays as it is written.
    pub fn expand(&mut self, text: &str, in_env: bool) -> Result<String> {
        let (mut expanded, mut rest) = (String::new(), text);
        while let Some((before, after)) = rest.split_once("${")
            && let Some((name, after)) = after.split_once('}')
        {
            expanded.push_str(before);
            expanded.push_str(&self.value(name, in_env)?.unwrap_or_else(|| format!("${{{name}}}")));
            rest = after;
        }
        Ok(expanded + rest)
    }

    fn value(&mut self, name: &str, in_env: bool) -> Result<Option<String>> {
        let as_text = |path: &Path| path.to_string_lossy().into_owned();
        Ok(match name.split_once(':') {
            Some(("env", name)) => Some(self.lookup(name).with_context(|| format!("{name} is not set"))?),
            Some(("input", id)) => Some(self.input(id)?),
            Some((name, default)) => {
                default.strip_prefix('-').map(|default| self.lookup(name).unwrap_or(default.into()))
            }
            None => match name {
                "workspaceFolder" => Some(as_text(self.workspace)),
                "workspaceFolderBasename" => self.workspace.file_name().map(|name| as_text(name.as_ref())),
                "userHome" => env::home_dir().map(|home| as_text(&home)),
                "pathSeparator" | "/" => Some("/".into()),
                _ if !in_env && self.own.is_some_and(|own| own.contains_key(name)) => None,
                _ => self.lookup(name),
            },
        })
    }

    fn lookup(&mut self, name: &str) -> Option<String> {
        (self.environment)(name).inspect(|value| self.secrets.add(name, value))
    }

    /// VS Code prompts for an input. A daemon cannot, so it reads the environment.
    fn input(&mut self, id: &str) -> Result<String> {
        let suffix = id.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let name = format!("SHORTLIST_INPUT_{suffix}");
        let declared =
            self.inputs.as_array().and_then(|inputs| inputs.iter().find(|input| input["id"] == id));
        let declared = declared.unwrap_or(&Value::Null);
        let value = (self.environment)(&name).or(declared["default"].as_str().map(String::from));
        let value = value.with_context(|| format!("the input `{id}` has no value; set {name}"))?;
        match declared["password"] == true || declared["password"] == "true" {
            true => self.secrets.add_credential(&value),
            false => self.secrets.add(id, &value),
        }
        Ok(value)
    }
}
