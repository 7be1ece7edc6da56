//! JSON Schema's keywords by the kind of value that they take, and JSON pointers into a schema.

/// What a keyword's value must be.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Schema,
    SchemaList,
    SchemaMap,
    Number,
    Count,
    Text,
    Flag,
    Other,
    Unknown,
}

pub(super) fn kind(keyword: &str) -> Kind {
    match keyword {
        "items"
        | "additionalProperties"
        | "propertyNames"
        | "contains"
        | "not"
        | "if"
        | "then"
        | "else"
        | "unevaluatedItems"
        | "unevaluatedProperties" => Kind::Schema,
        "allOf" | "anyOf" | "oneOf" | "prefixItems" => Kind::SchemaList,
        "properties" | "patternProperties" | "dependentSchemas" | "$defs" | "definitions" => Kind::SchemaMap,
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf" => Kind::Number,
        "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties"
        | "minContains" | "maxContains" => Kind::Count,
        "description" | "title" | "pattern" | "format" | "$ref" | "$comment" | "contentEncoding"
        | "contentMediaType" => Kind::Text,
        "uniqueItems" | "deprecated" | "readOnly" | "writeOnly" => Kind::Flag,
        "type" | "enum" | "const" | "required" | "dependentRequired" | "examples" => Kind::Other,
        _ => Kind::Unknown,
    }
}

/// The JSON pointer of `key` inside `path`.
pub fn child(path: &str, key: &str) -> String {
    format!("{path}/{}", key.replace('~', "~0").replace('/', "~1"))
}

/// Names a JSON pointer in a message.
pub(super) fn place(path: &str) -> String {
    if path.is_empty() { "the schema".into() } else { format!("`{}`", path.escape_debug()) }
}
