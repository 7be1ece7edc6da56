//! Finds which values of a list a text speaks of, by whole names or by parts of them.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use super::list::Item;
use super::phrase::{Term, split};
use crate::base::text::head;

/// Of a longer text only the start is searched.
const MAX_TEXT_BYTES: usize = 16 << 10;
const MAX_PHRASE_WORDS: usize = 4;

/// Positions of words in an [`Utterance`].
pub(super) type Positions = BTreeSet<usize>;

/// Whether a stem belongs to the action, like "turn" or "on", and so cannot be part of an unknown name.
pub(super) type IsAction<'a> = &'a dyn Fn(&str) -> bool;

/// A text split into terms, with the positions of each stem.
pub(super) struct Utterance<'t> {
    text: &'t str,
    words: Vec<(Term, Range<usize>)>,
    positions: HashMap<String, Vec<usize>>,
}

/// Which values of one list a text refers to.
#[derive(Default)]
pub(super) struct Mentions<'a> {
    /// The values that some words of the text single out.
    pub best: Vec<&'a Item>,
    /// The words that do so.
    pub positions: Positions,
    /// Those words also match other values by their room or kind, so the user may mean a group.
    pub may_be_group: bool,
    /// Values that match in part, but that the text leaves ambiguous or contradicts. A question suggests them.
    pub near: Vec<&'a Item>,
    /// The text qualifies a name in a way that fits no value, as "attic light" does among other lights.
    pub is_contradicted: bool,
    /// Some of `near` match by their own names, and not just by room or kind.
    pub is_partly_named: bool,
}

struct Match<'a> {
    item: &'a Item,
    /// The words found in its names.
    own: Positions,
    /// Those, and the words found in its companions.
    all: Positions,
    is_exact: bool,
    /// Its companions account for all the words.
    is_in_group: bool,
}

impl<'t> Utterance<'t> {
    pub fn new(text: &'t str) -> Self {
        let words = split(head(text, MAX_TEXT_BYTES));
        let mut positions = HashMap::<_, Vec<_>>::new();
        for (position, (term, _)) in words.iter().enumerate() {
            positions.entry(term.stem.clone()).or_default().push(position);
        }
        Self { text, words, positions }
    }

    /// The words where one of `phrases` is said whole.
    pub fn exact_matches(&self, phrases: &[Vec<Term>]) -> Positions {
        let mut found = Positions::new();
        for phrase in phrases {
            for &start in
                phrase.first().and_then(|first| self.positions.get(&first.stem)).into_iter().flatten()
            {
                let stems = self.words[start..].iter().take(phrase.len()).map(|(term, _)| &term.stem);
                if stems.eq(phrase.iter().map(|term| &term.stem)) {
                    found.extend(start..start + phrase.len());
                }
            }
        }
        found
    }

    /// Whether the text holds one of the item's names in full.
    pub fn names(&self, item: &Item) -> bool {
        !self.exact_matches(&item.phrases).is_empty()
    }

    /// The words that belong to any of `phrases`, in whatever order.
    fn partial_matches<'p>(&self, phrases: impl Iterator<Item = &'p Vec<Term>>) -> Positions {
        let mut found = Positions::new();
        for phrase in phrases {
            let mut previous = Positions::new();
            for term in phrase {
                let follows = |position: &usize| {
                    position.checked_sub(1).is_some_and(|before| previous.contains(&before))
                };
                let positions = self.positions.get(&term.stem).into_iter().flatten().copied();
                previous = positions.filter(|position| !term.is_stop_word || follows(position)).collect();
                found.extend(&previous);
            }
        }
        found
    }

    /// The words of the values' companions, such as their kind.
    pub fn companions(&self, items: &[&Item]) -> Positions {
        self.partial_matches(items.iter().flat_map(|item| &item.with).flat_map(|with| &with.phrases))
    }

    pub fn mentions<'a>(&self, items: &[&'a Item], is_action: IsAction) -> Mentions<'a> {
        let mut groups = HashMap::<Positions, Vec<Match>>::new();
        for found in items.iter().filter_map(|item| self.matched(item)) {
            groups.entry(found.all.clone()).or_default().push(found);
        }
        // A value is dropped if another one matches all of its words and more.
        let is_subsumed = |positions: &Positions| {
            groups.keys().any(|more| more.len() > positions.len() && more.is_superset(positions))
        };
        let mut leading: Vec<_> = groups.iter().filter(|(positions, _)| !is_subsumed(positions)).collect();
        leading.sort_by_key(|(positions, _)| *positions);
        let mut mentions = Mentions::default();
        for (positions, group) in leading {
            let meant = best_matches(group);
            let is_exact = meant.iter().any(|found| found.is_exact);
            let is_contradicted = !is_exact && meant.iter().all(|found| self.contradicts(found, is_action));
            let is_one = meant.iter().all(|found| found.item.value() == meant[0].item.value());
            if (is_exact || is_one) && !is_contradicted {
                mentions.best.extend(meant.iter().map(|found| found.item));
                mentions.positions.extend(positions);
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
        let (mut own, whole) = (self.partial_matches(item.phrases.iter()), self.exact_matches(&item.phrases));
        own.extend(&whole);
        let companions = self.companions(&[item]);
        let (all, is_in_group) = (&own | &companions, companions.is_superset(&own));
        (!all.is_empty()).then_some(Match { item, own, all, is_exact: !whole.is_empty(), is_in_group })
    }

    /// Whether an unknown word stands right before a part of the name, or another number right after it.
    fn contradicts(&self, found: &Match, is_action: IsAction) -> bool {
        let other = |position: usize| {
            self.words.get(position).filter(|_| !found.all.contains(&position)).map(|(term, _)| term)
        };
        let has_number = found.item.phrases.iter().flatten().any(Term::is_number);
        found.all.iter().any(|&position| {
            let before = position.checked_sub(1).filter(|&before| self.is_joined(before)).and_then(other);
            let is_renumbered =
                |term: &Term| term.is_number() && (has_number || !found.own.contains(&position));
            before.is_some_and(|term| !term.is_stop_word && !is_action(&term.stem))
                || other(position + 1).is_some_and(is_renumbered)
        })
    }

    /// Whether no punctuation parts the word at `position` from the next.
    fn is_joined(&self, position: usize) -> bool {
        let Some([(_, this), (_, next)]) = self.words.get(position..position + 2) else { return false };
        !self.text[this.end..next.start].contains([',', '.', ';', ':', '!', '?', '\n'])
    }

    /// The stretches of text that could be the name of something else than the words at `known`.
    pub fn unknown_names(&self, known: &Positions, is_action: IsAction) -> Vec<&'t str> {
        let term = |position: usize| &self.words[position].0;
        let is_unknown = |position| {
            !known.contains(&position) && !term(position).is_stop_word && !is_action(&term(position).stem)
        };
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

/// Chooses among values that match the same words. A name said in full wins. Failing that, a match by name
/// beats one by room or kind, and "Lamp" beats "Lamp 2".
fn best_matches<'g, 'a>(group: &'g [Match<'a>]) -> Vec<&'g Match<'a>> {
    if group.iter().any(|found| found.is_exact) {
        return group.iter().filter(|found| found.is_exact).collect();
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
