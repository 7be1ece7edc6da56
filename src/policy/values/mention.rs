//! Finds which values of a list a text speaks of, by whole names or by parts of them.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use super::list::Item;
use super::phrase::{Term, split};
use crate::base::text::head;

/// Of a longer text only the start is searched.
const MAX_TEXT_BYTES: usize = 16 << 10;
const MAX_PHRASE_WORDS: usize = 4;

/// Positions of words in a [`Speech`].
pub(super) type Places = BTreeSet<usize>;

/// Tells the stems that are about the action, and so are no part of an unknown name.
pub(super) type IsAction<'a> = &'a dyn Fn(&str) -> bool;

pub(super) struct Speech<'t> {
    text: &'t str,
    words: Vec<(Term, Range<usize>)>,
    places: HashMap<String, Vec<usize>>,
}

#[derive(Default)]
pub(super) struct Mentions<'a> {
    /// The values that some words of the text single out.
    pub best: Vec<&'a Item>,
    /// The words that do so.
    pub places: Places,
    /// Other values answer to those words too, by their room or kind, so a group may be meant.
    pub may_be_group: bool,
    /// Values that come near, but that the text does not tell apart or speaks against.
    pub near: Vec<&'a Item>,
    /// The text qualifies a name in a way that fits no value, as "attic light" does among other lights.
    pub is_contradicted: bool,
    /// Some of `near` answer by their names, and not just as a group.
    pub is_partly_named: bool,
}

struct Match<'a> {
    item: &'a Item,
    /// The words found in its names.
    own: Places,
    /// Those, and the words found in its companions.
    all: Places,
    is_whole: bool,
    /// Its companions account for all the words.
    is_in_group: bool,
}

impl<'t> Speech<'t> {
    pub fn new(text: &'t str) -> Self {
        let words = split(head(text, MAX_TEXT_BYTES));
        let mut places = HashMap::<_, Vec<_>>::new();
        for (place, (term, _)) in words.iter().enumerate() {
            places.entry(term.stem.clone()).or_default().push(place);
        }
        Self { text, words, places }
    }

    /// The words where one of `phrases` is said whole.
    pub fn whole(&self, phrases: &[Vec<Term>]) -> Places {
        let mut found = Places::new();
        for phrase in phrases {
            for &start in phrase.first().and_then(|first| self.places.get(&first.stem)).into_iter().flatten()
            {
                let said = self.words[start..].iter().take(phrase.len()).map(|(term, _)| &term.stem);
                if said.eq(phrase.iter().map(|term| &term.stem)) {
                    found.extend(start..start + phrase.len());
                }
            }
        }
        found
    }

    /// The words that belong to any of `phrases`, in whatever order.
    fn partly<'p>(&self, phrases: impl Iterator<Item = &'p Vec<Term>>) -> Places {
        let mut found = Places::new();
        for phrase in phrases {
            let mut previous = Places::new();
            for term in phrase {
                let follows =
                    |place: &usize| place.checked_sub(1).is_some_and(|before| previous.contains(&before));
                let places = self.places.get(&term.stem).into_iter().flatten().copied();
                previous = places.filter(|place| !term.is_weak || follows(place)).collect();
                found.extend(&previous);
            }
        }
        found
    }

    /// The words of the values' companions, such as their kind.
    pub fn companions(&self, items: &[&Item]) -> Places {
        self.partly(items.iter().flat_map(|item| &item.with).flat_map(|with| &with.phrases))
    }

    pub fn mentions<'a>(&self, items: &[&'a Item], is_action: IsAction) -> Mentions<'a> {
        let mut groups = HashMap::<Places, Vec<Match>>::new();
        for found in items.iter().filter_map(|item| self.matched(item)) {
            groups.entry(found.all.clone()).or_default().push(found);
        }
        // Values that account for only some of another's words are not meant.
        let is_outdone =
            |places: &Places| groups.keys().any(|more| more.len() > places.len() && more.is_superset(places));
        let mut leading: Vec<_> = groups.iter().filter(|(places, _)| !is_outdone(places)).collect();
        leading.sort_by_key(|(places, _)| *places);
        let mut mentions = Mentions::default();
        for (places, group) in leading {
            let meant = plainest(group);
            let is_whole = meant.iter().any(|found| found.is_whole);
            let is_contradicted = !is_whole && meant.iter().all(|found| self.contradicts(found, is_action));
            let is_one = meant.iter().all(|found| found.item.value() == meant[0].item.value());
            if (is_whole || is_one) && !is_contradicted {
                mentions.best.extend(meant.iter().map(|found| found.item));
                mentions.places.extend(places);
                mentions.may_be_group |= group
                    .iter()
                    .any(|rival| rival.is_in_group && rival.item.value() != meant[0].item.value());
            } else {
                mentions.near.extend(meant.iter().map(|found| found.item));
                mentions.is_contradicted |= is_contradicted;
                mentions.is_partly_named |= meant.iter().any(|found| !found.is_in_group);
            }
        }
        mentions
    }

    fn matched<'a>(&self, item: &'a Item) -> Option<Match<'a>> {
        let (mut own, whole) = (self.partly(item.phrases.iter()), self.whole(&item.phrases));
        own.extend(&whole);
        let companions = self.companions(&[item]);
        let (all, is_in_group) = (&own | &companions, companions.is_superset(&own));
        (!all.is_empty()).then_some(Match { item, own, all, is_whole: !whole.is_empty(), is_in_group })
    }

    /// Whether an unknown word stands right before a part of the name, or another number right after it.
    fn contradicts(&self, found: &Match, is_action: IsAction) -> bool {
        let other = |place: usize| {
            self.words.get(place).filter(|_| !found.all.contains(&place)).map(|(term, _)| term)
        };
        let has_number = found.item.phrases.iter().flatten().any(Term::is_number);
        found.all.iter().any(|&place| {
            let before = place.checked_sub(1).filter(|&before| self.is_joined(before)).and_then(other);
            let is_renumbered = |term: &Term| term.is_number() && (has_number || !found.own.contains(&place));
            before.is_some_and(|term| !term.is_weak && !is_action(&term.stem))
                || other(place + 1).is_some_and(is_renumbered)
        })
    }

    /// Whether no punctuation parts the word at `place` from the next.
    fn is_joined(&self, place: usize) -> bool {
        let Some([(_, this), (_, next)]) = self.words.get(place..place + 2) else { return false };
        !self.text[this.end..next.start].contains([',', '.', ';', ':', '!', '?', '\n'])
    }

    /// The stretches of text that could be the name of something else than the words at `known`.
    pub fn unknown_names(&self, known: &Places, is_action: IsAction) -> Vec<&'t str> {
        let term = |place: usize| &self.words[place].0;
        let is_unknown =
            |place| !known.contains(&place) && !term(place).is_weak && !is_action(&term(place).stem);
        let mut names = Vec::new();
        let mut start = 0;
        while start < self.words.len() {
            let mut end = start;
            if is_unknown(start) {
                let goes_on =
                    |next: usize| is_unknown(next) || known.contains(&next) || term(next).is_number();
                while end + 1 - start < MAX_PHRASE_WORDS && self.is_joined(end) && goes_on(end + 1) {
                    end += 1;
                }
                names.push(&self.text[self.words[start].1.start..self.words[end].1.end]);
            }
            start = end + 1;
        }
        names
    }
}

/// Of values that match the same words: those said whole, or else those with the most of them in their
/// names, and of these the one whose name the others only add to.
fn plainest<'g, 'a>(group: &'g [Match<'a>]) -> Vec<&'g Match<'a>> {
    if group.iter().any(|found| found.is_whole) {
        return group.iter().filter(|found| found.is_whole).collect();
    }
    let is_by_name = group.iter().any(|found| found.own == found.all && !found.is_in_group);
    let mut group: Vec<_> = group.iter().filter(|found| !is_by_name || found.own == found.all).collect();
    let name = |found: &'g Match<'a>| &found.item.phrases[0];
    let shortest = group.iter().copied().map(name).min_by_key(|name| name.len()).cloned().unwrap_or_default();
    if group.iter().all(|found| name(found).starts_with(&shortest)) {
        group.retain(|found| *name(found) == shortest);
    }
    group
}
