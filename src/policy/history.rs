//! Which tools past requests have used, and which of them together.

use std::collections::HashMap;

use super::corrections::wording;
use crate::catalog::Catalog;

/// A larger set says little about any two of its tools, and its pairs grow with the square.
const MAX_SET_TOOLS: usize = 8;
/// What a tool's score gains if it always comes with the best one. It is small, so that it settles only near ties.
const MAX_GAIN: f32 = 0.12;

/// One answered request.
#[derive(Default)]
pub struct Use {
    /// Each tool's name and server.
    pub called: Vec<(String, Option<String>)>,
    /// The labels of the tools that the model was shown.
    pub shown: Vec<String>,
}

#[derive(Default)]
pub struct History(pub Vec<Use>);

impl History {
    /// How often each tool of `catalog` was shown to the model.
    pub fn uses(&self, catalog: &Catalog) -> Vec<u32> {
        let mut uses = vec![0; catalog.len()];
        let shown = self.0.iter().flat_map(|request| &request.shown);
        shown.filter_map(|label| catalog.find(label, None)).for_each(|tool| uses[tool] += 1);
        uses
    }
}

/// The tools that were called together, in the history or as the tools of one example.
#[derive(Default)]
pub struct Sets {
    /// For each tool, how many sets hold it, and how many of those hold each other tool.
    partners: HashMap<usize, (u32, HashMap<usize, u32>)>,
}

impl Sets {
    pub fn of(catalog: &Catalog, history: &History) -> Self {
        let mut by_example = HashMap::<_, Vec<_>>::new();
        for (position, tool) in catalog.tools().iter().enumerate() {
            tool.examples.iter().for_each(|text| by_example.entry(wording(text)).or_default().push(position));
        }
        let found = |request: &Use| -> Vec<usize> {
            request.called.iter().filter_map(|(name, server)| catalog.find(name, server.as_deref())).collect()
        };
        let mut sets = Self::default();
        for mut set in history.0.iter().map(found).chain(by_example.into_values()) {
            set.sort_unstable();
            set.dedup();
            for &tool in set.iter().filter(|_| set.len() <= MAX_SET_TOOLS) {
                let (count, others) = sets.partners.entry(tool).or_default();
                *count += 1;
                set.iter()
                    .filter(|&&other| other != tool)
                    .for_each(|&other| *others.entry(other).or_default() += 1);
            }
        }
        sets
    }

    /// Raises the partners of the best tool, each by how often it came with that one, and never past it.
    pub fn lift(&self, scores: &mut [f32]) {
        if self.partners.is_empty() {
            return;
        }
        let best = scores.iter().copied().enumerate().rev().max_by(|a, b| a.1.total_cmp(&b.1));
        let Some((top, (count, others))) =
            best.and_then(|(tool, top)| Some((top, self.partners.get(&tool)?)))
        else {
            return;
        };
        for (&other, &together) in others {
            // The root keeps a tool with many partners from lifting none of them.
            let gain = MAX_GAIN * (together as f32 / (count + 1) as f32).sqrt();
            scores[other] = scores[other].max((scores[other] + gain).min(top.next_down()));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::catalog::Tool;

    #[test]
    fn partners_from_the_log_and_from_examples_rise_but_never_lead() {
        let tool = |(name, examples): (&str, &[&str])| {
            Tool::from_value(&json!({"name": name, "examples": examples})).unwrap().into()
        };
        let trip = &["Plan my trip"][..];
        let catalog =
            Catalog::new([("fly", trip), ("sleep", trip), ("pay", &[]), ("sing", &[])].map(tool).into())
                .unwrap();
        let called = |names: &[&str]| Use {
            called: names.iter().map(|&name| (name.into(), None)).collect(),
            shown: Vec::new(),
        };
        let history =
            History(vec![called(&["fly", "pay"]), called(&["pay", "fly", "gone"]), called(&["sing"])]);
        let lifted = |mut scores: [f32; 4]| {
            Sets::of(&catalog, &history).lift(&mut scores);
            scores
        };
        let [fly, sleep, pay, sing] = lifted([0.6, 0.3, 0.3, 0.3]);
        assert!(fly == 0.6 && pay > sleep && sleep > sing && sing == 0.3);
        assert!(lifted([0.6, 0.59, 0.59, 0.3])[1..].iter().all(|&score| score < 0.6));
        assert_eq!(lifted([0.3, 0.3, 0.3, 0.6]), [0.3, 0.3, 0.3, 0.6]);
    }
}
