//! Renders a Jinja chat template the way Python's `transformers` does.

use std::fmt::Write;

use anyhow::{Context, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use serde_json::Value as Json;

const NAME: &str = "chat template";

pub struct Template {
    environment: Environment<'static>,
}

impl Template {
    pub fn new(source: &str, bos: &str, eos: &str) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        // minijinja can iterate over `none`; Python cannot, and templates test for that.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: String| {
            jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
                .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
        });
        environment.add_global("bos_token", bos);
        environment.add_global("eos_token", eos);
        environment.add_global("add_generation_prompt", true);
        environment.add_global("enable_thinking", false);
        environment
            .add_template_owned(NAME, without_generation_tags(source))
            .context("the model's chat template does not parse")?;
        Ok(Self { environment })
    }

    /// Renders a conversation up to where the model's reply starts.
    pub fn render(&self, messages: &[Json], tools: &[Json]) -> Result<String> {
        let list = |items: &[Json]| Value::from(items.iter().map(from_json).collect::<Vec<_>>());
        let tools = if tools.is_empty() { Value::from(()) } else { list(tools) };
        let context = Value::from_pairs([("messages", list(messages)), ("tools", tools)]);
        Ok(self.environment.get_template(NAME)?.render(context)?)
    }
}

/// `{% generation %}` only marks spans for training. An always-true block keeps its whitespace rules.
fn without_generation_tags(source: &str) -> String {
    let mut source = source.to_owned();
    for open in ["{% ", "{%- "] {
        for (tag, block) in [("generation ", "if true "), ("endgeneration ", "endif ")] {
            for close in ["%}", "-%}"] {
                source = source.replace(&format!("{open}{tag}{close}"), &format!("{open}{block}{close}"));
            }
        }
    }
    source
}

fn from_json(json: &Json) -> Value {
    match json {
        Json::Null => Value::from(()),
        Json::Bool(value) => Value::from(*value),
        Json::Number(number) => match number.as_i128() {
            Some(integer) => Value::from(integer),
            None => Value::from(number.as_f64().unwrap_or_default()),
        },
        Json::String(text) => Value::from(text.as_str()),
        Json::Array(items) => Value::from(items.iter().map(from_json).collect::<Vec<_>>()),
        Json::Object(map) => {
            Value::from_pairs(map.iter().map(|(key, value)| (key.as_str(), from_json(value))))
        }
    }
}

/// JSON as Python's `json.dumps` writes it, which is what models saw in training.
pub fn python_json(json: &Json) -> String {
    Layout::default().dump(&from_json(json))
}

/// The same without spaces.
pub fn compact_json(json: &Json) -> String {
    Layout { comma: ",".into(), colon: ":".into(), ..Layout::default() }.dump(&from_json(json))
}

/// Unlike the built-in filter, this keeps the order of keys and leaves `<`, `>` and `'` alone.
fn tojson(value: &Value, indent: Option<usize>, options: Kwargs) -> Result<String, Error> {
    let mut layout = Layout { indent: indent.or(options.get("indent")?), ..Layout::default() };
    if layout.indent.is_some() {
        layout.comma = ",".into();
    }
    if let Some([comma, colon]) = options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        (layout.comma, layout.colon) = (comma.clone(), colon.clone());
    }
    layout.sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or_default();
    let json = layout.dump(value);
    Ok(if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        escape_non_ascii(&json)
    } else {
        json
    })
}

fn escape_non_ascii(json: &str) -> String {
    let mut escaped = String::new();
    for unit in json.encode_utf16() {
        match u8::try_from(unit).ok().filter(u8::is_ascii) {
            Some(ascii) => escaped.push(ascii.into()),
            None => _ = write!(escaped, "\\u{unit:04x}"),
        }
    }
    escaped
}

/// Python writes very small and very large floats with a signed exponent of two digits.
fn python_number(value: &Value) -> String {
    let float = f64::try_from(value.clone()).ok().filter(|_| !value.is_integer());
    let scientific = float.map(|float| format!("{float:e}")).unwrap_or_default();
    match scientific.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((digits, power)) if !(-4..16).contains(&power) => format!("{digits}e{power:+03}"),
        _ => value.to_string(),
    }
}

struct Layout {
    indent: Option<usize>,
    comma: String,
    colon: String,
    sort_keys: bool,
}

impl Default for Layout {
    fn default() -> Self {
        Self { indent: None, comma: ", ".into(), colon: ": ".into(), sort_keys: false }
    }
}

impl Layout {
    fn dump(&self, value: &Value) -> String {
        let mut out = String::new();
        self.write(value, 0, &mut out);
        out
    }

    fn write(&self, value: &Value, depth: usize, out: &mut String) {
        match value.kind() {
            ValueKind::Undefined | ValueKind::None => out.push_str("null"),
            ValueKind::Bool => out.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number => out.push_str(&python_number(value)),
            ValueKind::Map => self.write_items(value, ['{', '}'], depth, out),
            ValueKind::Seq | ValueKind::Iterable => self.write_items(value, ['[', ']'], depth, out),
            _ => _ = write!(out, "{}", Json::from(value.to_string())),
        }
    }

    fn write_items(&self, value: &Value, [open, close]: [char; 2], depth: usize, out: &mut String) {
        let new_line = |depth: usize, out: &mut String| {
            if let Some(indent) = self.indent {
                _ = write!(out, "\n{:1$}", "", indent * depth);
            }
        };
        out.push(open);
        let mut empty = true;
        let mut items: Vec<_> = value.try_iter().into_iter().flatten().collect();
        if self.sort_keys && open == '{' {
            items.sort();
        }
        for item in items {
            if !std::mem::take(&mut empty) {
                out.push_str(&self.comma);
            }
            new_line(depth + 1, out);
            if open == '{' {
                _ = write!(out, "{}{}", Json::from(item.to_string()), self.colon);
                self.write(&value.get_item(&item).unwrap_or_default(), depth + 1, out);
            } else {
                self.write(&item, depth + 1, out);
            }
        }
        if !empty {
            new_line(depth, out);
        }
        out.push(close);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn floats_are_written_as_in_python() {
        assert_eq!(
            python_json(&json!([1e-5, 0.0001, -1.5e16, 1e15, 0.0])),
            "[1e-05, 0.0001, -1.5e+16, 1000000000000000.0, 0.0]"
        );
    }

    #[test]
    fn the_date_is_today_s() {
        let year = || jiff::ZonedDateTime::now().year().to_string();
        let (before, template) = (year(), Template::new("{{ strftime_now('%Y') }}", "", "").unwrap());
        assert!([before, year()].contains(&template.render(&[], &[]).unwrap()));
    }

    #[test]
    fn tojson_matches_python() {
        let template =
            Template::new("{{ tools[0] | tojson }}|{{ tools[0] | tojson(indent=1) }}", "", "").unwrap();
        let tool = json!({"z": "<a> 'é'\n", "a": [1, 2.0, true, null], "e": {}});
        assert_eq!(
            template.render(&[], &[tool]).unwrap(),
            "{\"z\": \"<a> 'é'\\n\", \"a\": [1, 2.0, true, null], \"e\": {}}|\
             {\n \"z\": \"<a> 'é'\\n\",\n \"a\": [\n  1,\n  2.0,\n  true,\n  null\n ],\n \"e\": {}\n}"
        );
    }
}
