//! A proposed call while it is being checked: its arguments so far, and what is in doubt.

use serde_json::Value;

use super::slots::Slot;
use crate::catalog::Tool;
use crate::chat::Call;
use crate::llm::ValueOdds;
use crate::policy::Wording;
use crate::retrieval::spoken;
use crate::router::caller::{ProposedCall, ValueProbabilities};
use crate::router::record::Reason;

/// A question names at most this many choices.
const MAX_CHOICES_NAMED: usize = 12;

pub struct Draft<'a> {
    pub tool: &'a Tool,
    pub call: &'a ProposedCall,
    pub arguments: Value,
    /// The arguments that code has confirmed or written, by JSON pointer. The model's odds no longer count there.
    settled: Vec<String>,
    doubts: Vec<(String, Value, Reason)>,
    /// The optional parameters that were taken out, since nobody gave their values.
    pub dropped: Vec<String>,
}

impl<'a> Draft<'a> {
    pub fn new(tool: &'a Tool, call: &'a ProposedCall) -> Self {
        let arguments = tool.visible(call.arguments.clone());
        Self { tool, call, arguments, settled: Vec::new(), doubts: Vec::new(), dropped: Vec::new() }
    }

    pub fn as_call(&self) -> Call {
        let (name, server) = (self.tool.name.clone(), self.tool.server.clone());
        Call { name, server, arguments: self.tool.completed(self.arguments.clone()) }
    }

    pub fn is_given(&self) -> bool {
        matches!(self.call.odds, ValueProbabilities::Given)
    }

    pub fn settle(&mut self, slot: &Slot) {
        self.settled.push(slot.pointer.clone());
    }

    pub fn is_settled(&self, slot: &Slot) -> bool {
        self.settled.contains(&slot.pointer)
            || self.call.arguments.pointer(&slot.pointer) != slot.value.as_ref()
    }

    pub fn doubt(&mut self, slot: &Slot, reason: Reason) {
        if self.doubts.iter().all(|(name, ..)| *name != slot.name) {
            let mut property = slot.property.clone();
            if let Some(unit) = self.tool.declared().and_then(|declared| declared.units.get(&slot.pointer)) {
                property["unit"] = unit.as_str().into();
            }
            self.doubts.push((slot.name.clone(), property, reason));
        }
    }

    pub fn has_doubts(&self) -> bool {
        !self.doubts.is_empty()
    }

    /// Takes out an optional value that nobody gave.
    pub fn leave_out(&mut self, slot: &mut Slot) {
        slot.set(&mut self.arguments, None);
        self.dropped.push(slot.name.clone());
    }

    /// The odds of the top-level argument that holds `slot`.
    fn odds(&self, slot: &Slot) -> Option<ValueOdds> {
        let key = if slot.is_top_level() { &slot.name } else { slot.pointer.split('/').nth(1)? };
        match &self.call.odds {
            ValueProbabilities::Unknown => None,
            ValueProbabilities::Given | ValueProbabilities::Certain => {
                Some(ValueOdds { chosen: 1.0, forbidden: 0.0 })
            }
            ValueProbabilities::Stock(odds) => {
                odds.get(key).map(|&chosen| ValueOdds { chosen, forbidden: 0.0 })
            }
            ValueProbabilities::Tuned(odds) => odds.get(key).copied(),
        }
    }

    /// The probability that the model gave to the value.
    pub fn probability(&self, slot: &Slot) -> Option<f32> {
        self.odds(slot).map(|odds| odds.chosen)
    }

    /// The probability that it gave to what the grammar forbade there.
    pub fn forbidden(&self, slot: &Slot) -> Option<f32> {
        self.odds(slot).map(|odds| odds.forbidden)
    }

    /// The question about the values in doubt, if there are any.
    pub fn question(&self, wording: &Wording) -> Option<(Reason, String)> {
        let &(_, _, reason) = self.doubts.first()?;
        let described: Vec<_> =
            self.doubts.iter().map(|(name, property, _)| describe(name, property, wording)).collect();
        let question = wording.missing(&described.join(&format!(" {} ", wording.and)));
        let cause = match reason {
            Reason::UnlistedValue => &wording.unlisted,
            Reason::OutOfRange => &wording.out_of_range,
            _ => "",
        };
        Some((reason, format!("{cause} {question}").trim().into()))
    }
}

/// A parameter's name, with its choices, or its range in the unit that an overlay gave it.
fn describe(name: &str, property: &Value, wording: &Wording) -> String {
    let allowed = match (property["enum"].as_array(), &property["minimum"], &property["maximum"]) {
        (Some(choices), ..) => {
            let choice = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            let more = (choices.len() > MAX_CHOICES_NAMED).then(|| "…".to_owned());
            choices.iter().take(MAX_CHOICES_NAMED).map(choice).chain(more).collect::<Vec<_>>().join(", ")
        }
        (_, Value::Number(least), Value::Number(most)) => format!("{least} {} {most}", wording.to),
        (_, Value::Number(least), _) => format!("≥ {least}"),
        (_, _, Value::Number(most)) => format!("≤ {most}"),
        _ => return spoken(name),
    };
    let unit = property["unit"].as_str().map(|unit| format!(" {unit}")).unwrap_or_default();
    format!("{} ({allowed}{unit})", spoken(name))
}
