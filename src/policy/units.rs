//! Units of measurement by the names that people and schemas give them. The `measurements` crate converts.

use jiff::SignedDuration;
use measurements::{
    Angle, AngularVelocity, Force, Frequency, Length, Mass, Measurement, Power, Pressure, Speed, Temperature,
    Volume,
};

use crate::retrieval::words;

/// The most words in a unit's name.
pub const MAX_UNIT_WORDS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dimension {
    Length,
    Time,
    Angle,
    Mass,
    Volume,
    Speed,
    Rotation,
    Temperature,
    Force,
    Pressure,
    Frequency,
    Power,
    Share,
}

/// A unit, as the line that takes its values to its dimension's base unit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Unit {
    pub dimension: Dimension,
    /// Its name in the singular.
    pub name: &'static str,
    scale: f64,
    offset: f64,
}

type Row = (&'static str, Dimension, fn(f64) -> f64);

macro_rules! row {
    ($names:literal, $dimension:ident, $make:expr) => {
        ($names, Dimension::$dimension, |value| $make(value).as_base_units())
    };
}

/// Names are in the singular and in American spelling.
const UNITS: &[Row] = &[
    row!("meter, m", Length, Length::from_meters),
    row!("centimeter, cm", Length, Length::from_centimeters),
    row!("millimeter, mm", Length, Length::from_millimeters),
    row!("kilometer, km", Length, Length::from_kilometers),
    row!("inch, inche", Length, Length::from_inches),
    row!("foot, feet, ft", Length, Length::from_feet),
    row!("yard, yd", Length, Length::from_yards),
    row!("mile, mi", Length, Length::from_miles),
    ("millisecond, ms, msec, milli", Dimension::Time, |value| {
        value * SignedDuration::from_millis(1).as_secs_f64()
    }),
    ("second, sec, s", Dimension::Time, |value| value),
    ("minute, min", Dimension::Time, |value| value * SignedDuration::from_mins(1).as_secs_f64()),
    ("hour, hr, h", Dimension::Time, |value| value * SignedDuration::from_hours(1).as_secs_f64()),
    ("day", Dimension::Time, |value| value * SignedDuration::from_hours(24).as_secs_f64()),
    ("week", Dimension::Time, |value| value * SignedDuration::from_hours(7 * 24).as_secs_f64()),
    row!("degree, deg", Angle, Angle::from_degrees),
    row!("radian, rad", Angle, Angle::from_radians),
    row!("turn, revolution, circle", Angle, |turns| Angle::from_degrees(360.0 * turns)),
    row!("kilogram, kg, kilo", Mass, Mass::from_kilograms),
    row!("gram, g", Mass, Mass::from_grams),
    row!("milligram, mg", Mass, Mass::from_milligrams),
    row!("tonne", Mass, Mass::from_tonnes),
    row!("pound, lb", Mass, Mass::from_pounds),
    row!("ounce, oz", Mass, Mass::from_ounces),
    row!("liter, l", Volume, Volume::from_liters),
    row!("milliliter, ml", Volume, Volume::from_milliliters),
    row!("gallon, gal", Volume, Volume::from_gallons),
    row!("meter per second, mps", Speed, Speed::from_meters_per_second),
    row!("centimeter per second", Speed, |value| Speed::from_meters_per_second(value / 100.0)),
    row!("millimeter per second", Speed, |value| Speed::from_meters_per_second(value / 1000.0)),
    row!("kilometer per hour, kph, kmh", Speed, Speed::from_kilometers_per_hour),
    row!("mile per hour, mph", Speed, Speed::from_miles_per_hour),
    row!("revolution per minute, rpm", Rotation, AngularVelocity::from_rpm),
    row!("radian per second", Rotation, AngularVelocity::from_radians_per_second),
    row!("degree per second", Rotation, |value: f64| AngularVelocity::from_radians_per_second(
        value.to_radians()
    )),
    row!(
        "degree celsius, celsius, centigrade, degree centigrade, degree c, c",
        Temperature,
        Temperature::from_celsius
    ),
    row!("degree fahrenheit, fahrenheit, degree f, f", Temperature, Temperature::from_fahrenheit),
    row!("newton, n", Force, Force::from_newtons),
    row!("kilonewton, kn", Force, |value| Force::from_newtons(1000.0 * value)),
    row!("bar", Pressure, Pressure::from_bars),
    row!("millibar, mbar, hpa", Pressure, Pressure::from_millibars),
    row!("kilopascal, kpa", Pressure, Pressure::from_kilopascals),
    row!("psi", Pressure, Pressure::from_psi),
    row!("hertz, hz", Frequency, Frequency::from_hertz),
    row!("kilohertz, khz", Frequency, Frequency::from_kilohertz),
    row!("megahertz, mhz", Frequency, Frequency::from_megahertz),
    row!("watt, w", Power, Power::from_watts),
    row!("kilowatt, kw", Power, Power::from_kilowatts),
    ("percent, pct, per cent", Dimension::Share, |value| value / 100.0),
];

impl Unit {
    /// Reads a name such as `cm`, `metres`, `km/h` or `°F`.
    pub fn parse(text: &str) -> Option<Self> {
        let text = spelled_out(text).to_lowercase();
        Self::of_words(&words(&text).collect::<Vec<_>>())
    }

    /// The unit that exactly these words name. They must be in lower case.
    pub fn of_words(words: &[&str]) -> Option<Self> {
        if let [amount, "per" | "a" | "an", time] = words {
            let (amount, time) = (Self::of_words(&[amount])?, Self::of_words(&[time])?);
            return Self::named(&format!("{} per {}", amount.name, time.name));
        }
        let american = |word: &&str| word.replace("metre", "meter").replace("litre", "liter");
        let name = words.iter().map(american).collect::<Vec<_>>().join(" ");
        let name = name.replace("degrees", "degree").replace("deg ", "degree ");
        Self::named(&name).or_else(|| Self::named(name.strip_suffix('s').filter(|stem| stem.len() > 1)?))
    }

    fn named(name: &str) -> Option<Self> {
        let &(names, dimension, to_base) =
            UNITS.iter().find(|row| row.0.split(", ").any(|own| own == name))?;
        let offset = to_base(0.0);
        Some(Self { dimension, name: names.split(", ").next()?, scale: to_base(1.0) - offset, offset })
    }

    /// `value` in the unit `to`, which must be of the same dimension.
    pub fn convert(self, value: f64, to: Self) -> f64 {
        if self == to { value } else { (value * self.scale + self.offset - to.offset) / to.scale }
    }

    /// The same for a difference: five degrees warmer is nine in Fahrenheit, and not 41.
    pub fn convert_difference(self, value: f64, to: Self) -> f64 {
        if self == to { value } else { value * self.scale / to.scale }
    }
}

/// The text with words in place of the signs that units are written with.
pub fn spelled_out(text: &str) -> String {
    text.replace('/', " per ").replace('°', " degrees ").replace('%', " percent ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_read_in_any_spelling_and_converted() {
        for (value, from, to, wanted) in [
            (5.0, "Centimetres", "m", 0.05),
            (2.0, "inches", "mm", 50.8),
            (36.0, "km/h", "metres per second", 10.0),
            (212.0, "°F", "celsius", 100.0),
            (1.5, "hrs", "s", 5400.0),
            (250.0, "ms", "seconds", 0.25),
            (0.5, "turn", "deg", 180.0),
        ] {
            let got = Unit::parse(from).unwrap().convert(value, Unit::parse(to).unwrap());
            assert!((got - wanted).abs() < 1e-6, "{value} {from} gave {got} {to}");
        }
        assert_eq!(["parsecs", "", "m per kg"].map(Unit::parse), [None; 3]);
    }
}
