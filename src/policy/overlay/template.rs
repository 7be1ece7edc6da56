//! Sentences with `{names}` in them.

/// The pieces of `template`: text as `Err`, and the name between each pair of braces as `Ok`.
fn pieces(template: &str) -> impl Iterator<Item = Result<&str, &str>> {
    let mut parts = template.split('{');
    let first = parts.next().map(Err);
    first.into_iter().chain(parts.flat_map(|part| match part.split_once('}') {
        Some((name, text)) => [Ok(name.trim()), Err(text)],
        None => [Err("{"), Err(part)],
    }))
}

pub fn names(template: &str) -> impl Iterator<Item = &str> {
    pieces(template).flatten()
}

/// The sentence, or `None` if a name has no value. Braces in a value stay text.
pub fn fill(template: &str, value: impl Fn(&str) -> Option<String>) -> Option<String> {
    pieces(template).map(|piece| piece.map_or_else(|text| Some(text.to_owned()), &value)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_never_read_as_a_template() {
        let value = |name: &str| (name == "a").then(|| "{b}".to_owned());
        assert_eq!(fill("{a} and { a } {", value).unwrap(), "{b} and {b} {");
        assert_eq!(fill("{a} and {b}", value), None);
    }
}
