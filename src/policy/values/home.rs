//! Reads the entities that Home Assistant lists in its system prompt, and says which of its tools take them.
//!
//! It dumps them as a YAML list. `names` joins the name and its aliases with commas, and `areas` does the
//! same for the one area that the entity is in.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde::Deserialize;

use super::file::{MAX_NAME_BYTES, MAX_VALUES};
use super::list::{Item, List, Unlisted};
use super::mention::Utterance;
use super::phrase::{Term, phrase};
use crate::chat::{Message, Role};
use crate::policy::pattern::Pattern;

const FIRST_KEY: &str = "- names: ";
const SEPARATOR: &str = ", ";
/// The most parts that one name with commas is taken to have.
const MAX_PARTS: usize = 3;
/// How many of the user's turns are searched for a name with commas.
const RECENT_TURNS: usize = 4;
/// A voice satellite's own area follows these words.
const HERE: &str = "You are in area ";
const AFTER_HERE: [&str; 2] = [" (floor ", " and all generic commands"];
/// The ways in which an intent can pick an entity without its name.
const SELECTORS: [&str; 4] = ["area", "floor", "domain", "device_class"];

const INTENTS: [&str; 1] = ["*Hass*"];
const CLEAN_AREA: [&str; 1] = ["*HassVacuumCleanArea"];
const LIVE_CONTEXT: [&str; 1] = ["*GetLiveContext"];
const MEDIA: [&str; 2] = ["*media_player__search_media", "*media_player__play_media"];
const BROADCAST: [&str; 1] = ["*assist_satellite__broadcast"];

#[derive(Deserialize)]
struct Entity {
    names: String,
    domain: Option<String>,
    areas: Option<String>,
}

/// What one system prompt lists.
///
/// A name may itself hold a comma, and then reads like a name and an alias. It is taken whole where the
/// prompt shows it to be one name, or where the user says all of it.
pub(super) struct Home {
    entities: Vec<Entity>,
    here: Option<String>,
    /// The texts with commas that are known to be one name.
    whole: HashSet<String>,
    /// Those that may be, with their terms.
    doubtful: Vec<(String, Vec<Term>)>,
    lists: Arc<Vec<List>>,
}

pub(super) fn has_entities(prompt: &str) -> bool {
    prompt.lines().any(|line| line.starts_with(FIRST_KEY))
}

impl Home {
    /// It has no lists if the block cannot be read.
    pub fn read(prompt: &str) -> Self {
        let in_block =
            |line: &&str| line.starts_with(FIRST_KEY) || line.starts_with(' ') || line.trim().is_empty();
        let block = prompt.lines().skip_while(|line| !line.starts_with(FIRST_KEY)).take_while(in_block);
        let entities: Option<Vec<Entity>> =
            serde_saphyr::from_str(&block.collect::<Vec<_>>().join("\n")).ok();
        let entities = entities.filter(|entities| entities.len() <= MAX_VALUES).unwrap_or_default();
        let here = prompt.split_once(HERE).and_then(|(_, rest)| {
            let line = rest.lines().next()?;
            AFTER_HERE.iter().find_map(|end| Some(line.split_once(end)?.0.to_owned()))
        });
        let whole =
            distinguishing_names(&entities).into_iter().chain(here.as_deref()).map(String::from).collect();
        let joined = entities.iter().flat_map(|entity| [&entity.names].into_iter().chain(&entity.areas));
        let doubtful: HashSet<_> = joined.flat_map(|joined| readings(joined).skip(1)).collect();
        let doubtful = doubtful.into_iter().map(|name| (name.to_owned(), phrase(name))).collect();
        let mut home = Self { entities, here, whole, doubtful, lists: Arc::default() };
        home.lists = home.lists_with(&home.whole).into();
        home
    }

    pub fn lists(&self, messages: &[Message]) -> Arc<Vec<List>> {
        let mut whole = self.whole.clone();
        for turn in messages.iter().rev().filter(|message| message.role == Role::User).take(RECENT_TURNS) {
            let said = Utterance::new(&turn.content);
            let is_said =
                |(_, terms): &&(_, Vec<Term>)| !said.exact_matches(std::slice::from_ref(terms)).is_empty();
            whole.extend(self.doubtful.iter().filter(is_said).map(|(name, _)| name.clone()));
        }
        if whole.len() == self.whole.len() { self.lists.clone() } else { self.lists_with(&whole).into() }
    }

    /// A parameter takes the first list that names it, so the intents' own lists come last.
    fn lists_with(&self, whole: &HashSet<String>) -> Vec<List> {
        if self.entities.is_empty() {
            return Vec::new();
        }
        // The entities of a domain, or all. Each goes with its area, under the parameter `area`, and its domain.
        let entities = |domain: Option<&str>, area: Option<&str>| {
            let item = |entity: &Entity| {
                let with = [(area, &entity.areas), (Some("domain"), &entity.domain)].into_iter();
                let with =
                    with.filter_map(|(key, joined)| Some((key?.to_owned(), names(joined.as_ref()?, whole))));
                Some(names(&entity.names, whole))
                    .filter(|names| !names.is_empty())
                    .map(|names| Item::new(names, with))
            };
            let wanted = |entity: &&Entity| domain.is_none() || entity.domain.as_deref() == domain;
            self.entities.iter().filter(wanted).filter_map(item).collect()
        };
        let areas = || {
            let mut seen = HashSet::new();
            let joined = self.entities.iter().filter_map(|entity| entity.areas.as_ref()).chain(&self.here);
            let areas = joined.map(|joined| names(joined, whole));
            let areas = areas.filter(|names| names.first().is_some_and(|name| seen.insert(name.clone())));
            areas.map(|names| Item::new(names, [])).collect()
        };
        let list = |tools: &[&str], parameter: &str, items| List {
            parameters: tools.iter().map(|tools| (Pattern::new(tools), parameter.to_owned())).collect(),
            items,
            ..List::default()
        };
        let here = || self.here.clone();
        vec![
            // Its `area` is the place to clean, wherever the vacuum is kept. The prompt lacks an area that
            // has no exposed entity.
            list(&CLEAN_AREA, "name", entities(Some("vacuum"), None)),
            List { implied: here(), unlisted: Unlisted::PassIfSaid, ..list(&CLEAN_AREA, "area", areas()) },
            // Without an area it reaches the whole home.
            List { unlisted: Unlisted::PassIfSaid, ..list(&BROADCAST, "area", areas()) },
            // It only reads, and its filters also match a part of a name.
            List { unlisted: Unlisted::Pass, ..list(&LIVE_CONTEXT, "name", entities(None, Some("area"))) },
            List { unlisted: Unlisted::Pass, ..list(&LIVE_CONTEXT, "area", areas()) },
            list(&MEDIA, "player_name", entities(Some("media_player"), Some("player_area"))),
            List { implied: here(), ..list(&MEDIA, "player_area", areas()) },
            List {
                // A timer's name is made up on the spot.
                except: Some(Pattern::new("*Timer*")),
                selectors: SELECTORS.map(String::from).into(),
                ..list(&INTENTS, "name", entities(None, Some("area")))
            },
            List { implied: here(), ..list(&INTENTS, "area", areas()) },
        ]
    }
}

/// What the first name in `joined` may be, shortest first.
fn readings(joined: &str) -> impl Iterator<Item = &str> {
    let ends = joined.match_indices(SEPARATOR).map(|(end, _)| end).chain([joined.len()]);
    ends.take(MAX_PARTS).take_while(|&end| end <= MAX_NAME_BYTES).map(|end| &joined[..end])
}

/// No two areas have one name, and two entities of one kind in one area are of no use with one. Where they
/// start alike, what follows the comma is therefore part of the name.
fn distinguishing_names(entities: &[Entity]) -> Vec<&str> {
    let names = entities.iter().map(|entity| (Some((&entity.domain, &entity.areas)), &*entity.names));
    let areas = entities.iter().filter_map(|entity| Some((None, entity.areas.as_deref()?)));
    let (all, mut uses) = (names.chain(areas).collect::<HashSet<_>>(), HashMap::<_, usize>::new());
    for &(group, joined) in &all {
        readings(joined).for_each(|name| *uses.entry((group, name)).or_default() += 1);
    }
    let shortest_unique = |(group, joined)| readings(joined).find(|name| uses[&(group, *name)] == 1);
    all.into_iter().filter_map(shortest_unique).filter(|name| name.contains(SEPARATOR)).collect()
}

/// The name, and then its aliases.
fn names(joined: &str, whole: &HashSet<String>) -> Vec<String> {
    let name = readings(joined).skip(1).filter(|name| whole.contains(*name)).last().unwrap_or_default();
    let names = [name].into_iter().chain(joined[name.len()..].split(SEPARATOR)).map(str::trim);
    names.filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len())).map(String::from).collect()
}
