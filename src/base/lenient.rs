//! Reads a value as the type that is wanted, where its writer plainly meant that type.
//!
//! `"3"` and `3.0` are read as the integer 3, `"true"` and `yes` as a boolean, `"MENU"` as the variant `menu`,
//! and one value as a list of one. Anything else fails as it would have, with the parser's own line number.

use std::fmt;

use serde::de::value::{MapAccessDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, SeqAccess, Visitor};

/// The boolean that a word stands for.
pub fn boolean(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// Wraps a deserializer of a self-describing format, and in turn each of its parts.
pub struct Lenient<T>(pub T);

/// Passes on what the parser found, converted to what is wanted.
struct Converting<V>(Wanted, V);

#[derive(Clone, Copy)]
enum Wanted {
    AsFound,
    Number,
    Boolean,
    List,
    Variant(&'static [&'static str]),
}

macro_rules! converted {
    ($wanted:ident: $($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
            self.0.deserialize_any(Converting(Wanted::$wanted, visitor))
        }
    )*};
}

/// Forwards methods, with the visitor passed through `$wrap`.
macro_rules! forwarded {
    ($wrap:expr; $($method:ident($($argument:ident: $kind:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>(self, $($argument: $kind,)* visitor: V) -> Result<V::Value, D::Error> {
            self.0.$method($($argument,)* $wrap(visitor))
        }
    )*};
}

fn as_found<V>(visitor: V) -> Converting<V> {
    Converting(Wanted::AsFound, visitor)
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Lenient<D> {
    type Error = D::Error;

    converted!(Number: deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_f32);
    converted!(Number: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_f64);
    converted!(Boolean: deserialize_bool);
    converted!(List: deserialize_seq);
    forwarded! { as_found;
        deserialize_option() deserialize_map() deserialize_newtype_struct(name: &'static str)
        deserialize_struct(name: &'static str, fields: &'static [&'static str])
    }
    // YAML gives text as it is spelt, so that `007` stays "007", only if it is asked for text.
    forwarded! { std::convert::identity;
        deserialize_any() deserialize_ignored_any() deserialize_identifier() deserialize_unit()
        deserialize_char() deserialize_str() deserialize_string() deserialize_bytes() deserialize_byte_buf()
        deserialize_unit_struct(name: &'static str) deserialize_tuple(length: usize)
        deserialize_tuple_struct(name: &'static str, length: usize)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        self.0.deserialize_any(Converting(Wanted::Variant(variants), visitor))
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Converting<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.1.expecting(f)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<V::Value, E> {
        let word = text.trim();
        match self.0 {
            Wanted::Number => match (word.parse(), word.parse::<f64>()) {
                (Ok(integer), _) => self.visit_i64(integer),
                (_, Ok(number)) if number.is_finite() => self.visit_f64(number),
                _ => self.1.visit_str(text),
            },
            Wanted::Boolean => match boolean(text) {
                Some(value) => self.1.visit_bool(value),
                None => self.1.visit_str(text),
            },
            Wanted::Variant(variants) => {
                let variant = variants.iter().find(|variant| variant.eq_ignore_ascii_case(word));
                self.1.visit_enum(variant.map_or(text, |variant| variant).into_deserializer())
            }
            Wanted::List => self.list_of(Some(text)),
            Wanted::AsFound => self.1.visit_str(text),
        }
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<V::Value, E> {
        self.1.visit_bool(value)
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<V::Value, E> {
        match self.0 {
            Wanted::List => self.list_of(Some(value)),
            _ => self.1.visit_i64(value),
        }
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<V::Value, E> {
        match self.0 {
            Wanted::List => self.list_of(Some(value)),
            _ => self.1.visit_u64(value),
        }
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<V::Value, E> {
        match self.0 {
            Wanted::List => self.list_of(Some(value)),
            Wanted::Number if value as i64 as f64 == value => self.1.visit_i64(value as i64),
            _ => self.1.visit_f64(value),
        }
    }

    fn visit_unit<E: de::Error>(self) -> Result<V::Value, E> {
        match self.0 {
            Wanted::List => self.list_of(None::<&str>),
            _ => self.1.visit_unit(),
        }
    }

    fn visit_none<E: de::Error>(self) -> Result<V::Value, E> {
        match self.0 {
            Wanted::List => self.list_of(None::<&str>),
            _ => self.1.visit_none(),
        }
    }

    fn visit_some<D: Deserializer<'de>>(self, input: D) -> Result<V::Value, D::Error> {
        self.1.visit_some(Lenient(input))
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, input: D) -> Result<V::Value, D::Error> {
        self.1.visit_newtype_struct(Lenient(input))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<V::Value, A::Error> {
        self.1.visit_seq(Lenient(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<V::Value, A::Error> {
        match self.0 {
            Wanted::List => self.list_of(Some(MapAccessDeserializer::new(fields))),
            Wanted::Variant(_) => self.1.visit_enum(MapAccessDeserializer::new(Lenient(fields))),
            _ => self.1.visit_map(Lenient(fields)),
        }
    }
}

impl<'de, V: Visitor<'de>> Converting<V> {
    fn list_of<E: de::Error>(self, item: Option<impl IntoDeserializer<'de, E>>) -> Result<V::Value, E> {
        self.1.visit_seq(Lenient(SeqDeserializer::new(item.into_iter())))
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Lenient<S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<S::Value, D::Error> {
        self.0.deserialize(Lenient(input))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Lenient<A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.0.next_element_seed(Lenient(seed))
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Lenient<A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.0.next_key_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.0.next_value_seed(Lenient(seed))
    }
}
