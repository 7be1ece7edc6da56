//! Makes the numbers of a request's calls agree with what was said.
//!
//! A small model copies digits well and converts them badly, so code converts. Each spoken number serves one
//! argument, in order, which tells "5 cm, then 5 m" apart.

use serde_json::Value;

use super::draft::Draft;
use super::said::{self, Said};
use super::slots::{Slot, slots};
use crate::catalog;
use crate::chat::{Conversation, Role};
use crate::policy::{Dimension, Unit};
use crate::router::record::Reason;

/// So many of the user's turns are read for number words and units. Digits count anywhere.
const TURNS_READ: usize = 8;
/// A number this near a converted one is that one, rounded.
const TOLERANCE: f64 = 0.02;
/// A model that is this sure of a number, when none was spoken for it, has read an idiom such as "full speed".
const SURE: f32 = 0.9;
/// The same for a change to an earlier call's number, such as "a bit more".
const SURE_OF_A_CHANGE: f32 = 0.2;

/// What the conversation says of numbers.
struct Heard<'a> {
    conversation: &'a Conversation,
    /// The request's quantities, and whether each serves an argument yet.
    request: Vec<(Said, bool)>,
    /// Those of the user's earlier turns, latest first.
    earlier: Vec<Said>,
    /// Every number in digits outside the user's own turns.
    elsewhere: Vec<f64>,
    call_count: usize,
}

pub fn reconcile(drafts: &mut [Draft], conversation: &Conversation) {
    let has_numbers = |draft: &Draft| slots(draft.tool, &draft.arguments).iter().any(is_numeric);
    if !drafts.iter().any(has_numbers) {
        return;
    }
    let (mut heard, mut open) = (Heard::new(conversation, drafts), Vec::new());
    heard.deal_out(drafts);
    for (at, draft) in drafts.iter_mut().enumerate() {
        let is_open = |slot: &Slot| is_numeric(slot) && !draft.is_settled(slot);
        let mut slots: Vec<_> = slots(draft.tool, &draft.arguments).into_iter().filter(is_open).collect();
        heard.split_duration(draft, &mut slots);
        slots.retain_mut(|slot| !heard.explains(draft, slot));
        open.extend(slots.into_iter().map(|slot| (at, slot.unit(draft.tool), slot)));
    }
    for (at, unit, slot) in &open {
        // A quantity that is left over goes to the one argument that could take it.
        let competes = |(_, other, rival): &&(usize, Option<Unit>, Slot)| {
            other.map(|unit| unit.dimension) == unit.map(|unit| unit.dimension)
                && (rival.value.is_some() || slot.value.is_none())
        };
        let is_alone = open.iter().filter(competes).count() == 1;
        heard.settle(&mut drafts[*at], &mut slot.clone(), *unit, is_alone);
    }
}

fn is_numeric(slot: &Slot) -> bool {
    let takes_number = slot.takes("number") || slot.takes("integer");
    slot.choices().is_none() && (slot.number().is_some() || slot.is_empty() && takes_number)
}

fn is_near(a: f64, b: f64, tolerance: f64) -> bool {
    (a.abs() - b.abs()).abs() <= tolerance * b.abs() + f64::EPSILON
}

impl Said {
    fn has_part(&self, value: f64) -> bool {
        self.parts.iter().any(|&part| is_near(value, part, 0.0))
    }

    /// Its value in `unit`, if it measures the same thing.
    fn in_unit(&self, unit: Option<Unit>) -> Option<f64> {
        let (from, to) = self.unit.zip(unit).filter(|(from, to)| from.dimension == to.dimension)?;
        let is_difference = self.after.as_deref() == Some("by");
        Some(if is_difference {
            from.convert_difference(self.value, to)
        } else {
            from.convert(self.value, to)
        })
    }

    /// Whether its digits could be meant as they are for a parameter in `unit`.
    fn is_plain_for(&self, unit: Option<Unit>) -> bool {
        self.unit.zip(unit).is_none_or(|(own, unit)| {
            // Degrees alone may be a temperature's, and "5 m" may be minutes.
            own.name == "degree" && unit.dimension == Dimension::Temperature
                || self.is_abbreviated && own.dimension != unit.dimension
        })
    }

    /// The right number for a parameter in `unit`, if `value` was taken from this quantity.
    fn corrects(&self, value: f64, unit: Option<Unit>) -> Option<f64> {
        if let Some(converted) = self.in_unit(unit) {
            let is_source = is_near(value, converted, TOLERANCE) || self.has_part(value);
            // The model may have put a direction into the sign.
            let is_signed =
                unit.is_some_and(|unit| unit.dimension == Dimension::Temperature) || self.value < 0.0;
            return is_source
                .then(|| if is_signed && self.unit != unit { converted } else { converted.copysign(value) });
        }
        let is_share = self.unit.map_or(self.value.abs() <= 1.0, |own| own.dimension == Dimension::Share);
        let as_share =
            is_share && [100.0, 0.01].iter().any(|factor| is_near(value, self.value * factor, 1e-9));
        (self.is_plain_for(unit) && (self.has_part(value) || as_share)).then_some(value)
    }
}

impl<'a> Heard<'a> {
    fn new(conversation: &'a Conversation, drafts: &[Draft]) -> Self {
        let turns = conversation.iter().rev().filter(|message| message.role == Role::User);
        let mut spoken = turns.take(TURNS_READ).map(|turn| said::quantities(&turn.content));
        let request = spoken.next().unwrap_or_default().into_iter().map(|said| (said, false)).collect();
        let others = conversation.iter().filter(|message| message.role != Role::User);
        let calls =
            conversation.iter().flat_map(|message| &message.calls).map(|call| call.arguments.to_string());
        let elsewhere =
            others.map(|message| message.content.clone()).chain(calls).flat_map(|text| said::digits(&text));
        let (earlier, elsewhere) = (spoken.flatten().collect(), elsewhere.collect());
        let call_count = drafts.len() + conversation.calls_made().count();
        let mut heard = Self { conversation, request, earlier, elsewhere, call_count };
        // A number within a text, a choice or a call that was already made is spoken for.
        let values = drafts.iter().flat_map(|draft| slots(draft.tool, &draft.arguments));
        let texts = values.filter(|slot| !is_numeric(slot)).filter_map(|slot| Some(slot.value?.to_string()));
        let made = conversation.calls_made().map(|call| call.arguments.to_string());
        for taken in texts.chain(made).flat_map(|text| said::quantities(&text.replace('_', " "))) {
            let free =
                heard.request.iter_mut().find(|(said, is_used)| !is_used && said.has_part(taken.value));
            free.into_iter().for_each(|(_, is_used)| *is_used = true);
        }
        heard
    }

    /// Where as many steps take a kind of quantity as the request has, each gets its own, in order. That mends
    /// a step whose number the model has converted badly, unless another number shows a different order.
    fn deal_out(&mut self, drafts: &mut [Draft]) {
        let mut takers = Vec::new();
        for (at, draft) in drafts.iter().enumerate() {
            let numeric = slots(draft.tool, &draft.arguments).into_iter().filter(is_numeric);
            takers
                .extend(numeric.filter_map(|slot| Some((at, slot.unit(draft.tool)?, slot.number()?, slot))));
        }
        while let Some(&(_, first, ..)) = takers.first() {
            let steps: Vec<_> = takers.extract_if(.., |taker| taker.1.dimension == first.dimension).collect();
            let fits = |(said, is_used): &&mut (Said, bool)| {
                !is_used && !said.is_past && said.in_unit(Some(first)).is_some()
            };
            let spoken: Vec<_> = self.request.iter_mut().filter(fits).collect();
            let is_in_order = steps.iter().zip(&spoken).all(|(&(_, unit, value, _), own)| {
                let is_source = |said: &Said| said.corrects(value, Some(unit)).is_some();
                is_source(&own.0)
                    || own.0.unit != Some(unit) && !spoken.iter().any(|other| is_source(&other.0))
            });
            let is_one_each = steps.len() == spoken.len() && steps.windows(2).all(|two| two[0].0 != two[1].0);
            if steps.len() < 2 || !is_one_each || !is_in_order {
                continue;
            }
            for ((at, unit, value, mut slot), (said, is_used)) in steps.into_iter().zip(spoken) {
                let converted = || Some(said.in_unit(Some(unit))? * if value < 0.0 { -1.0 } else { 1.0 });
                let right = said.corrects(value, Some(unit)).or_else(converted).unwrap_or(value);
                write(&mut drafts[at], &mut slot, right);
                *is_used = true;
            }
        }
    }

    /// Deals with a tool that takes one duration as several fields, such as hours and minutes.
    fn split_duration(&mut self, draft: &mut Draft, slots: &mut Vec<Slot>) {
        let field_unit = |slot: &Slot| {
            Unit::parse(&slot.name)
                .filter(|unit| unit.dimension == Dimension::Time && slot.unit(draft.tool).is_some())
        };
        let mut fields: Vec<_> =
            slots.iter().filter_map(|slot| Some((field_unit(slot)?, slot.clone()))).collect();
        if fields.len() < 2 {
            return;
        }
        slots.retain(|slot| fields.iter().all(|(_, field)| field.pointer != slot.pointer));
        fields.sort_by(|(a, _), (b, _)| b.convert(1.0, *a).total_cmp(&1.0));
        let smallest = fields[fields.len() - 1].0;
        let total: f64 =
            fields.iter().filter_map(|(unit, slot)| Some(unit.convert(slot.number()?, smallest))).sum();
        let durations: Vec<_> =
            self.request.iter().filter_map(|(said, _)| said.in_unit(Some(smallest))).collect();
        let &[mut rest] = &durations[..] else { return };
        if total == 0.0 || is_near(total, rest, 1e-9) {
            return;
        }
        for (unit, slot) in &mut fields {
            let size = unit.convert(1.0, smallest);
            let count = if *unit == smallest { rest } else { (rest / size + 1e-9).floor() };
            rest -= count * size;
            match count > 1e-9 || slot.is_required {
                true => write(draft, slot, count),
                false => slot.set(&mut draft.arguments, None),
            }
        }
    }

    /// Whether the slot's number was said. If it was said in another unit, it is converted.
    fn explains(&mut self, draft: &mut Draft, slot: &mut Slot) -> bool {
        let (Some(value), unit) = (slot.number(), slot.unit(draft.tool)) else { return false };
        let correct =
            |said: &Said| said.corrects(value, unit).filter(|_| !said.is_past || draft.tool.only_reads());
        let mut places: Vec<_> = (0..self.request.len()).collect();
        // Of two numbers for one call, the later is a correction.
        if self.call_count == 1 {
            places.reverse();
        }
        places.sort_by_key(|&at| self.request[at].1);
        let source = places.into_iter().find_map(|at| Some((at, correct(&self.request[at].0)?)));
        source.iter().for_each(|&(at, _)| self.request[at].1 = true);
        // A number from elsewhere does not stand in for a quantity that the request gives.
        let is_overruled = self
            .request
            .iter()
            .any(|(said, is_used)| !is_used && !said.is_past && said.in_unit(unit).is_some());
        let recalled = || {
            let in_digits = self.elsewhere.iter().any(|&number| is_near(value, number, 0.0)).then_some(value);
            self.earlier.iter().find_map(correct).or(in_digits).filter(|_| !is_overruled)
        };
        let Some(right) = source.map(|(_, right)| right).or_else(recalled) else { return false };
        if right != value {
            write(draft, slot, right);
        } else if source.is_some_and(|(at, _)| self.request[at].0.unit.is_some()) {
            draft.settle(slot);
        }
        true
    }

    /// Fills, corrects, drops or questions a slot that nothing explains.
    fn settle(&mut self, draft: &mut Draft, slot: &mut Slot, unit: Option<Unit>, is_alone: bool) {
        let free =
            || self.request.iter().enumerate().filter(|(_, (said, is_used))| !is_used && !said.is_past);
        let fitting: Vec<_> =
            free().filter_map(|(at, (said, _))| Some((at, said, said.in_unit(unit)?))).collect();
        if let (&[(at, said, converted)], true) = (&fitting[..], is_alone) {
            // In the same unit, another number may have been worked out from it, as a radius from a diameter.
            let is_meant = match &slot.value {
                Some(Value::Null) => true,
                Some(_) => said.unit != unit || !is_allowed(slot, converted) || !slot.is_required,
                None => said.after.is_some() && self.call_count == 1,
            };
            if is_meant {
                let is_reversed = slot.number().is_some_and(|value| value < 0.0) && said.value > 0.0;
                self.request[at].1 = true;
                return write(draft, slot, if is_reversed { -converted.abs() } else { converted });
            }
        }
        let Some(value) = slot.number().filter(|_| !draft.tool.only_reads()) else { return };
        // "One" is as often a pronoun.
        let is_rival = |said: &Said| said.in_unit(unit).is_some() || said.unit.is_none() && said.value != 1.0;
        let rivals: Vec<_> = free().map(|(_, (said, _))| said).filter(|said| is_rival(said)).collect();
        let is_default = slot.property["default"].as_f64() == Some(value);
        if rivals.iter().any(|said| !is_allowed(slot, said.in_unit(unit).unwrap_or(said.value)))
            && !is_default
        {
            return draft.doubt(slot, Reason::OutOfRange);
        }
        let is_misread = self.request.iter().any(|(said, _)| said.unit.is_some() && said.has_part(value));
        let mut calls = self.conversation.iter().flat_map(|message| &message.calls);
        let is_change =
            calls.any(|call| call.name == draft.call.name && call.arguments.pointer(&slot.pointer).is_some());
        let is_sure = draft
            .probability(slot)
            .is_some_and(|chance| chance >= if is_change { SURE_OF_A_CHANGE } else { SURE });
        let request = self.conversation.request().unwrap_or_default();
        let is_foreign = || {
            said::is_in_another_script(request) && said::digits(request).is_empty()
                || said::in_other_languages(request)
                    .iter()
                    .any(|&number| number > 1.0 && is_near(value, number, 0.0))
        };
        if is_default || !is_misread && (is_sure && (rivals.is_empty() || is_change) || is_foreign()) {
            return;
        }
        match slot.is_required || !rivals.is_empty() && value != 1.0 {
            true => draft.doubt(slot, Reason::MissingValue),
            false => draft.leave_out(slot),
        }
    }
}

/// `number` without the noise of a conversion, and as an integer where it is one.
fn tidy(slot: &Slot, number: f64) -> Value {
    let is_whole =
        !slot.takes("number") && slot.takes("integer") && is_near(number.round(), number, TOLERANCE);
    let number = if is_whole { number.round() } else { format!("{number:.7e}").parse().unwrap_or(number) };
    if number.fract() == 0.0 && number.abs() < 1e15 { (number as i64).into() } else { number.into() }
}

fn is_allowed(slot: &Slot, number: f64) -> bool {
    catalog::validate(slot.property, &tidy(slot, number)).is_ok()
}

/// Puts a number that was said into the call. One that the parameter does not allow is refused, never clipped.
fn write(draft: &mut Draft, slot: &mut Slot, number: f64) {
    slot.set(&mut draft.arguments, Some(tidy(slot, number)));
    draft.settle(slot);
    if !is_allowed(slot, number) {
        draft.doubt(slot, Reason::OutOfRange);
    }
}
