//! Keeps what a server was given in confidence out of whatever comes back from it.
//!
//! Messages about a server lose every configured value. Its tools and results lose only credentials,
//! since a plain setting, such as a time zone, may rightly appear in them. For the same reason, a credential
//! that is an ordinary word is hidden there only where it is labelled as a credential.

use std::cmp::Reverse;

use reqwest::Url;
use serde_json::Value;

use crate::base::lenient::boolean;
use crate::base::text;

const HIDDEN: &str = "[hidden]";
/// Shorter values are switches and numbers, which occur in any text.
const MIN_BYTES: usize = 4;
/// A longer run of letters or digits does not turn up by chance.
const MAX_WORD_BYTES: usize = 12;
const MAX_MESSAGE_BYTES: usize = 600;
/// Endings of the words that name a credential, as in `API_KEY`, `--token` or `accessToken`.
const CREDENTIAL_WORDS: &str =
    "key keys token secret password passwd pass pat auth authorization credentials cookie";

#[derive(Clone, Default)]
pub struct Secrets {
    /// Longest first, so that one which contains another is hidden whole.
    values: Vec<Secret>,
}

#[derive(Clone)]
struct Secret {
    text: String,
    is_credential: bool,
}

impl Secrets {
    /// Notes the value of a variable or header.
    pub fn add(&mut self, name: &str, value: &str) {
        match names_credential(name) {
            true => self.add_credential(value),
            false => self.push(value, false),
        }
        self.add_url(value);
    }

    pub fn add_credential(&mut self, value: &str) {
        self.push(value, true);
        let token = value.trim().strip_prefix("Bearer ").or(value.trim().strip_prefix("Basic "));
        token.into_iter().for_each(|token| self.push(token, true));
    }

    /// Notes the credentials in a command line: `--token X`, `--token=X`, `Name: X` and URLs.
    pub fn add_arguments(&mut self, arguments: &[String]) {
        for (position, argument) in arguments.iter().enumerate() {
            let next = arguments.get(position + 1).filter(|_| argument.starts_with('-'));
            let pair = argument.split_once(['=', ':']).or(next.map(|next| (&**argument, &**next)));
            if let Some((_, value)) = pair.filter(|(name, _)| names_credential(name)) {
                self.add_credential(value);
            }
            self.add_url(argument);
        }
    }

    fn add_url(&mut self, text: &str) {
        let Some(url) = Url::parse(text).ok().filter(Url::has_host) else { return };
        self.push(url.as_str(), false);
        url.password().into_iter().for_each(|password| self.push(password, true));
        url.query_pairs().for_each(|(name, value)| self.push(&value, names_credential(&name)));
    }

    fn push(&mut self, value: &str, is_credential: bool) {
        // A result often holds JSON as text, and a message may quote one line of a key.
        let quoted = Value::from(value).to_string();
        let forms = [value, &quoted[1..quoted.len() - 1]].into_iter().chain(value.lines()).map(str::trim);
        for text in forms.filter(|text| text.len() >= MIN_BYTES && boolean(text).is_none()) {
            match self.values.iter_mut().find(|known| known.text == text) {
                Some(known) => known.is_credential |= is_credential,
                None => self.values.push(Secret { text: text.into(), is_credential }),
            }
        }
        self.values.sort_by_key(|secret| Reverse(secret.text.len()));
    }

    /// One bounded line about the server, fit for a log or a page.
    pub fn message(&self, message: &str) -> String {
        let hidden =
            self.values.iter().fold(message.to_owned(), |text, secret| text.replace(&secret.text, HIDDEN));
        text::head(hidden.trim(), MAX_MESSAGE_BYTES).replace(char::is_control, " ")
    }

    pub fn has_credentials(&self) -> bool {
        self.values.iter().any(|secret| secret.is_credential)
    }

    /// Hides the credentials in a tool's definition. The names in it stay, since calls must use them.
    pub fn scrub_tool(&self, tool: &mut Value) {
        self.scrub_field("", tool, &["name", "required", "$ref"]);
    }

    /// Hides the credentials in every string of `value`.
    pub fn scrub(&self, value: &mut Value) {
        self.scrub_field("", value, &[]);
    }

    fn scrub_field(&self, key: &str, value: &mut Value, kept_keys: &[&str]) {
        match value {
            Value::String(text) if !kept_keys.contains(&key) => {
                for secret in self.values.iter().filter(|secret| secret.is_credential) {
                    *text = secret.hidden_in(key, text);
                }
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.scrub_field(key, item, kept_keys)),
            Value::Object(fields) => {
                fields.iter_mut().for_each(|(key, field)| self.scrub_field(key, field, kept_keys));
            }
            _ => {}
        }
    }
}

impl Secret {
    /// `text`, which is the value of `key`, without this credential.
    fn hidden_in(&self, key: &str, text: &str) -> String {
        if !self.is_ordinary() || (text == self.text && names_credential(key)) {
            return text.replace(&self.text, HIDDEN);
        }
        let mut pieces = text.split(&self.text);
        let mut hidden = pieces.next().unwrap_or_default().to_owned();
        for after in pieces {
            hidden += if is_labelled(&hidden, after) { HIDDEN } else { &self.text };
            hidden += after;
        }
        hidden
    }

    /// Whether it is a word or a number, like the passwords `postgres` and `1234`.
    fn is_ordinary(&self) -> bool {
        let is_word =
            self.text.starts_with(char::is_alphabetic) && self.text.chars().skip(1).all(char::is_lowercase);
        self.text.len() <= MAX_WORD_BYTES && (is_word || self.text.bytes().all(|byte| byte.is_ascii_digit()))
    }
}

/// Whether what stands between the two is given as a credential: `PASSWORD=…`, `"token": "…"` or `user:…@`.
fn is_labelled(before: &str, after: &str) -> bool {
    let quotes = ['"', '\'', '\\', ' '];
    let Some(name) = before.trim_end_matches(quotes).strip_suffix([':', '=']) else { return false };
    let last_word = name.trim_end_matches(quotes).rsplit(|c: char| !c.is_alphanumeric()).next();
    after.starts_with('@')
        || last_word.is_some_and(names_credential) && !after.starts_with(char::is_alphanumeric)
}

/// Only the last word counts: `TOKEN_FILE` and `AUTH_MODE` are plain settings.
fn names_credential(name: &str) -> bool {
    let name = name.trim().to_ascii_lowercase();
    CREDENTIAL_WORDS.split(' ').any(|word| name.ends_with(word))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn results_lose_credentials_and_messages_lose_every_value() {
        let mut secrets = Secrets::default();
        secrets.add("TZ", "Europe/Oslo");
        secrets.add("DEBUG", "1");
        secrets.add("Authorization", "Bearer abc\"def");
        secrets.add("DATABASE", "postgres://me:hunter2@db/main");
        secrets.add_arguments(&["--api-key", "k-123", "--token=t-456", "--root", "/data"].map(String::from));
        let mut result = json!({"a": ["Europe/Oslo 1 /data", "abc\\\"def hunter2 k-123 t-456"]});
        secrets.scrub(&mut result);
        assert_eq!(result, json!({"a": ["Europe/Oslo 1 /data", "[hidden] [hidden] [hidden] [hidden]"]}));
        assert_eq!(secrets.message("1 Europe/Oslo\n\x1babc\"def"), "1 [hidden]  [hidden]");
    }

    #[test]
    fn an_ordinary_word_is_hidden_only_where_it_is_given_as_a_credential() {
        let mut secrets = Secrets::default();
        secrets.add("POSTGRES_PASSWORD", "postgres");
        secrets.add("DISABLE_AUTH", "true");
        secrets.add("SORT_KEY", "created_at");
        let schema = json!({"properties": {"db": {"enum": ["postgres"]}}, "required": ["created_at"]});
        let tool =
            json!({"name": "postgres_created_at", "description": "Query postgres.", "inputSchema": schema});
        let data = json!({"text": r#"{"auth": true, "owner": "postgres"}"#, "user": "postgres"});
        let (mut listed, mut result) = (tool.clone(), data.clone());
        secrets.scrub_tool(&mut listed);
        secrets.scrub(&mut result);
        assert_eq!((listed, result), (tool, data));

        let leak = |password: &str| {
            let text =
                format!(r#"PGPASSWORD={password} {{"token": "{password}"}} postgres://me:{password}@db"#);
            json!({"text": text, "password": password})
        };
        let mut result = leak("postgres");
        secrets.scrub(&mut result);
        assert_eq!(result, leak(HIDDEN));
        assert_eq!(secrets.message("cannot log in with postgres"), "cannot log in with [hidden]");
    }
}
