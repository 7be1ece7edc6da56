//! Finds the schemas that are well-formed, but that no model could be decoded under.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, bail};
use serde_json::Value;

use super::keywords::place;
use super::limits::{MAX_DEPTH, MAX_PROPERTIES, Unusable};
use super::refs;
use super::types::type_names;

/// Refuses a normal schema with an object that is too wide, or with a value that must nest for ever.
pub(super) fn check(root: &Value) -> Result<()> {
    let (mut targets, mut too_wide) = (BTreeSet::new(), None);
    refs::walk(root, "", &mut |schema, path| {
        targets.extend(refs::pointer(&schema["$ref"]));
        if too_wide.is_none() && count_properties(root, schema) > MAX_PROPERTIES {
            too_wide = Some(place(path));
        }
    });
    if let Some(place) = too_wide {
        bail!(Unusable(format!("{place} is over the limit of {MAX_PROPERTIES} properties")));
    }
    // Each round finds the targets whose smallest value follows one more reference.
    let mut finite = HashSet::new();
    for _ in 0..MAX_DEPTH {
        let ends = |target: &String| root.pointer(target).is_none_or(|schema| can_end(schema, &finite));
        let found: Vec<_> = targets.extract_if(.., ends).collect();
        if found.is_empty() {
            break;
        }
        finite.extend(found);
    }
    let Some(endless) = targets.first() else { return Ok(()) };
    bail!(Unusable(format!("{} requires a `$ref` to itself, so no value of it ends", place(endless))))
}

/// The properties of one value, in all its alternatives.
fn count_properties(root: &Value, schema: &Value) -> usize {
    let own = schema["properties"].as_object().map_or(0, |properties| properties.len());
    own + refs::in_place(root, schema).map(|part| count_properties(root, part)).sum::<usize>()
}

/// Whether `schema` has a value that follows references only to `finite` targets.
fn can_end(schema: &Value, finite: &HashSet<String>) -> bool {
    let ends = |part: &Value| can_end(part, finite);
    let list = |key: &str| schema[key].as_array().into_iter().flatten();
    let ends_as = |kind: &str| match kind {
        "object" => list("required").filter_map(|name| schema["properties"].get(name.as_str()?)).all(ends),
        "array" => schema["minItems"].as_u64() < Some(1) || schema.get("items").is_none_or(ends),
        _ => true,
    };
    refs::pointer(&schema["$ref"]).is_none_or(|target| finite.contains(&target))
        && list("allOf").all(ends)
        && ["anyOf", "oneOf"].into_iter().all(|key| schema[key].is_null() || list(key).any(ends))
        // Without a type, any may be chosen, and an object must then be able to end too.
        && schema.get("type").map_or_else(|| ends_as("object"), |kind| type_names(kind).any(ends_as))
}
