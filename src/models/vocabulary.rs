//! Turns a byte-level BPE tokenizer and its chat template into GGUF metadata.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use llama_cpp_sys_2 as sys;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::gguf::Field;
use super::manifest::{Manifest, Recipe, TOKENIZER, TOKENIZER_CONFIG};

const TEMPLATE: &str = "chat_template.jinja";

#[derive(Deserialize)]
struct Tokenizer {
    added_tokens: Vec<AddedToken>,
    decoder: Value,
    model: Bpe,
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
    special: bool,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, usize>,
    merges: Vec<Merge>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

/// The `tokenizer.*` fields for a model whose embedding table has `size` rows.
pub fn fields(
    manifest: &Manifest,
    recipe: &Recipe,
    folder: &Path,
    size: usize,
) -> Result<Vec<(String, Field)>> {
    let tokenizer: Tokenizer = read_json(&folder.join(TOKENIZER))?;
    let config: Value = read_json(&folder.join(TOKENIZER_CONFIG))?;
    ensure!(tokenizer.decoder["type"] == "ByteLevel", "only byte-level BPE tokenizers can be converted");
    let template = if manifest.files.contains_key(TEMPLATE) {
        fs::read_to_string(folder.join(TEMPLATE))?
    } else {
        config["chat_template"].as_str().context("the model has no chat template")?.to_owned()
    };
    let (tokens, types) = token_table(tokenizer.model.vocab, tokenizer.added_tokens, size)?;
    let mut fields = Vec::new();
    for (key, role) in [("bos", "bos"), ("eos", "eos"), ("unknown", "unk"), ("padding", "pad")] {
        let token = &config[format!("{role}_token")];
        let text = token.as_str().or(token["content"].as_str());
        if let Some(id) = tokens.iter().position(|token| Some(token.as_str()) == text) {
            fields.push((format!("tokenizer.ggml.{key}_token_id"), Field::Count(id as u32)));
        }
    }
    let merges = tokenizer.model.merges.into_iter().map(|merge| match merge {
        Merge::Joined(pair) => pair,
        Merge::Pair(left, right) => format!("{left} {right}"),
    });
    let rest = [
        ("ggml.model", Field::Text("gpt2".into())),
        ("ggml.pre", Field::Text(recipe.pre_tokenizer.clone())),
        ("ggml.tokens", Field::Texts(tokens)),
        ("ggml.token_type", Field::Codes(types)),
        ("ggml.merges", Field::Texts(merges.collect())),
        ("ggml.add_bos_token", Field::Flag(config["add_bos_token"] == true)),
        ("chat_template", Field::Text(template)),
    ];
    fields.extend(rest.map(|(key, field)| (format!("tokenizer.{key}"), field)));
    Ok(fields)
}

/// Every token's text and llama.cpp type, by id.
fn token_table(
    vocab: HashMap<String, usize>,
    added: Vec<AddedToken>,
    size: usize,
) -> Result<(Vec<String>, Vec<i32>)> {
    let mut table: Vec<_> =
        (0..size).map(|id| (format!("[PAD{id}]"), sys::LLAMA_TOKEN_TYPE_UNUSED)).collect();
    let normal = vocab.into_iter().map(|(text, id)| (id, text, sys::LLAMA_TOKEN_TYPE_NORMAL));
    let added = added.into_iter().map(|AddedToken { id, content, special }| {
        // Models leave some `<|markers|>` unflagged; llama.cpp's own converter corrects them the same way.
        let control = special || (content.starts_with("<|") && content.ends_with("|>"));
        let kind = if control { sys::LLAMA_TOKEN_TYPE_CONTROL } else { sys::LLAMA_TOKEN_TYPE_USER_DEFINED };
        (id, content, kind)
    });
    for (id, text, kind) in normal.chain(added) {
        *table.get_mut(id).with_context(|| format!("token {id} has no embedding"))? = (text, kind);
    }
    Ok(table.into_iter().map(|(text, kind)| (text, kind as i32)).unzip())
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}
