//! Works out "tomorrow" and "on Friday" from the date that the system prompt gives.

use jiff::ToSpan;
use jiff::civil::{Date, Weekday};

use super::draft::Draft;
use super::said;
use super::slots::{Slot, slots};
use crate::chat::{Conversation, Role};
use crate::policy::Unit;
use crate::retrieval::{is_listed, words};

const WEEKDAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const MONTHS: &str = "january february march april june july august september october november december";
const FORMATS: &str = "%Y/%m/%d %Y.%m.%d %Y%m%d %d/%m/%Y %d.%m.%Y %d-%m-%Y %m/%d/%Y %m.%d.%Y %m-%d-%Y";
const ISO_FORMAT: &str = "%Y-%m-%d";

/// Sets the date of a request's only call, if the request names one day and names it relative to today.
pub fn resolve(draft: &mut Draft, conversation: &Conversation) {
    let is_date = |slot: &Slot| match slot.text() {
        Some(_) => written_date(slot).is_some(),
        None => slot.is_required && slot.is_empty() && slot.property["format"] == "date",
    };
    let dates: Vec<_> = slots(draft.tool, &draft.arguments).into_iter().filter(is_date).collect();
    let (Ok([mut slot]), Some(request)) = (<[_; 1]>::try_from(dates), conversation.request()) else { return };
    let system = conversation.iter().filter(|message| message.role == Role::System);
    let Some(today) = system.flat_map(|message| message.content.lines()).find_map(today) else { return };
    let written = written_date(&slot);
    if let Some(date) = named_day(request, today, written.map(|(date, ..)| date)) {
        let (format, rest) = written.map_or((ISO_FORMAT, ""), |(_, format, rest)| (format, rest));
        let value = format!("{}{rest}", date.strftime(format));
        slot.set(&mut draft.arguments, Some(value.into()));
        draft.settle(&slot);
    }
}

/// The date that a value starts with, its format, and what follows it. The format is ISO's, or one that the
/// description states, as in `DD/MM/YYYY` or `%d.%m.%Y`.
fn written_date<'a>(slot: &'a Slot) -> Option<(Date, &'static str, &'a str)> {
    let stated = slot.property["description"].as_str().unwrap_or_default().to_lowercase();
    let stated = stated.replace("yyyy", "%y").replace("mm", "%m").replace("dd", "%d").replace("%y", "%Y");
    FORMATS.split(' ').filter(|format| stated.contains(format)).chain([ISO_FORMAT]).find_map(|format| {
        let (date, rest) = slot.text()?.split_at_checked(Date::MAX.strftime(format).to_string().len())?;
        Some((Date::strptime(format, date).ok()?, format, rest))
    })
}

/// The first date of a line that speaks of the present.
fn today(line: &str) -> Option<Date> {
    words(line).any(|word| is_listed(word, "today now current date")).then(|| first_date(line))?
}

fn first_date(text: &str) -> Option<Date> {
    let parts: Vec<_> = words(text).filter(|word| !is_listed(word, "st nd rd th of")).collect();
    let read = |three: &[&str]| {
        let formats = ["%Y %m %d", "%d %B %Y", "%B %d %Y", "%d %b %Y", "%b %d %Y"].into_iter();
        formats
            .filter_map(|format| Date::strptime(format, three.join(" ")).ok())
            .find(|date| date.year() > 1900)
    };
    parts.windows(3).find_map(read)
}

fn named_day(request: &str, today: Date, written: Option<Date>) -> Option<Date> {
    let lower = request.to_lowercase();
    let parts: Vec<_> = words(&lower).collect();
    if first_date(request).is_some() || parts.iter().any(|word| is_listed(word, MONTHS)) {
        return None;
    }
    let by_word = |(at, &word): (usize, &&str)| {
        let follows = |lead: &[&str]| parts[..at].ends_with(lead);
        let days = match word {
            "today" | "tonight" => 0,
            "tomorrow" => 1 + i64::from(follows(&["day", "after"])),
            "yesterday" => -1 - i64::from(follows(&["day", "before"])),
            _ => {
                let day = WEEKDAYS.iter().position(|&day| day == word)?;
                let day = Weekday::from_monday_zero_offset(day as i8).ok()?;
                let coming = today.nth_weekday(if follows(&["last"]) { -1 } else { 1 }, day).ok()?;
                // "Next Friday" may be in the week after, and "Friday" may be today or past.
                let is_open = follows(&["next"])
                    || parts.contains(&"week")
                    || day == today.weekday()
                    || parts.contains(&"was");
                return written.filter(|date| is_open && date.weekday() == day).or(Some(coming));
            }
        };
        today.checked_add(days.days()).ok()
    };
    let by_count = |said: said::Said| {
        let unit = said.unit.filter(|unit| is_listed(unit.name, "day week") && said.value.fract() == 0.0)?;
        let days = unit.convert(said.value, Unit::parse("day")?) as i64;
        let days = if said.is_past { -days } else { (said.after? == "in").then_some(days)? };
        today.checked_add(jiff::Span::new().try_days(days).ok()?).ok()
    };
    let counted = said::quantities(request).into_iter().filter_map(by_count);
    let days: Vec<_> = parts.iter().enumerate().filter_map(by_word).chain(counted).collect();
    // "A week from Friday" is beyond these rules.
    let is_offset = parts
        .windows(2)
        .any(|pair| is_listed(pair[0], "day days week weeks") && is_listed(pair[1], "from on"));
    days.first().copied().filter(|_| days.len() == 1 && !is_offset)
}
