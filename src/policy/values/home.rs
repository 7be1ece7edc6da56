//! Reads the entities that Home Assistant lists in its system prompt.
//!
//! Its `helpers/llm.py` dumps them as a YAML list. `names` joins the name and its aliases with commas, and
//! `areas` does the same for the one area that the entity is in.

use std::collections::HashSet;

use serde::Deserialize;

use super::file::{MAX_NAME_BYTES, MAX_VALUES};
use super::list::{Item, List};

const FIRST_KEY: &str = "- names: ";
/// A voice satellite's own area follows these words.
const HERE: &str = "You are in area ";
const AFTER_HERE: [&str; 2] = [" (floor ", " and all generic commands"];
/// The ways in which an intent can pick an entity without its name.
const SELECTORS: [&str; 4] = ["area", "floor", "domain", "device_class"];

#[derive(Deserialize)]
struct Entity {
    names: String,
    domain: Option<String>,
    areas: Option<String>,
}

pub(super) fn has_entities(prompt: &str) -> bool {
    prompt.lines().any(|line| line.starts_with(FIRST_KEY))
}

/// The entities, for the `name` of an intent, and their areas. Empty if the block cannot be read.
pub(super) fn lists(prompt: &str) -> Vec<List> {
    let in_block =
        |line: &&str| line.starts_with(FIRST_KEY) || line.starts_with(' ') || line.trim().is_empty();
    let block = prompt.lines().skip_while(|line| !line.starts_with(FIRST_KEY)).take_while(in_block);
    let entities: Vec<Entity> =
        serde_saphyr::from_str(&block.collect::<Vec<_>>().join("\n")).unwrap_or_default();
    if entities.is_empty() || entities.len() > MAX_VALUES {
        return Vec::new();
    }
    let here = prompt.split_once(HERE).and_then(|(_, rest)| {
        let line = rest.lines().next()?;
        AFTER_HERE.iter().find_map(|end| Some(line.split_once(end)?.0.to_owned()))
    });
    let mut seen = HashSet::new();
    let areas =
        entities.iter().filter_map(|entity| entity.areas.as_deref()).chain(here.as_deref()).map(names);
    let areas = areas.filter(|names| names.first().is_some_and(|name| seen.insert(name.clone())));
    let areas = areas.map(|names| Item::new(names, [])).collect();
    let intents = |parameter: &str| vec![("*Hass*".parse().expect("not empty"), parameter.to_owned())];
    vec![
        List {
            parameters: intents("name"),
            // A timer's name is made up on the spot.
            except: "*Timer*".parse().ok(),
            items: entities.iter().filter_map(item).collect(),
            selectors: SELECTORS.map(String::from).into(),
            implied: None,
        },
        List { parameters: intents("area"), items: areas, implied: here, ..List::default() },
    ]
}

fn item(entity: &Entity) -> Option<Item> {
    let with = [("area", &entity.areas), ("domain", &entity.domain)];
    let with = with.into_iter().filter_map(|(key, joined)| Some((key.to_owned(), names(joined.as_ref()?))));
    Some(names(&entity.names)).filter(|names| !names.is_empty()).map(|names| Item::new(names, with))
}

fn names(joined: &str) -> Vec<String> {
    let names = joined.split(", ").map(str::trim).filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len()));
    names.map(String::from).collect()
}
