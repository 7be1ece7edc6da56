use std::fs;
use std::path::Path;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::ApproximateTokEnv;
use llguidance::{Matcher, ParserFactory};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use super::grammar::GrammarSchema;
use super::normal::normal_schema;
use super::*;

fn tool(definition: Value) -> Arc<Tool> {
    Arc::new(Tool::from_value(&definition).unwrap())
}

/// A tool with one required argument, `x`.
fn taking(schema: Value) -> Arc<Tool> {
    tool(json!({"name": "t", "parameters": {"properties": {"x": schema}, "required": ["x"]}}))
}

/// Whether a model could write `value` under this grammar.
fn decodes(grammar: &GrammarSchema, value: &Value) -> bool {
    let mut factory =
        ParserFactory::new(&ApproximateTokEnv::single_byte_env(), Default::default(), &[]).unwrap();
    let parser = factory.quiet().create_parser(TopLevelGrammar::from_json_schema(grammar.schema.clone()));
    let mut matcher = Matcher::new(Ok(parser.unwrap()));
    let bytes: Vec<u32> = value.to_string().bytes().map(u32::from).collect();
    matcher.consume_tokens(&bytes).is_ok() && matcher.is_accepting().unwrap()
}

fn load(files: &[(&str, &str)]) -> Result<Catalog> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    Catalog::load(&[folder.path().to_owned()])
}

fn labels_of(catalog: &Catalog) -> Vec<&str> {
    (0..catalog.len()).map(|index| catalog.label(index)).collect()
}

#[test]
fn a_misspelt_key_is_read_and_reported() {
    let schema = json!({"properties": {"to": {"type": "string"}}});
    let slipped = tool(json!({"name": "go", "descripton": "Goes.", "inputschema": schema}));
    assert!(slipped.same_as(&tool(json!({"name": "go", "description": "Goes.", "inputSchema": schema}))));
    assert_eq!(slipped.repairs[0], "the key \"descripton\" is read as `description`");
    let other_word = tool(json!({"name": "go", "descriptor": "0x2a19"}));
    assert!(
        other_word.description.is_empty() && other_word.repairs[0].ends_with("did you mean `description`?")
    );
    assert!(tool(json!({"name": "go", "outputSchema": schema})).same_as(&tool(json!({"name": "go"}))));
}

#[test]
fn a_file_of_servers_points_to_its_flag() {
    let error = Tool::from_value(&json!({"mcpServers": {"files": {"command": "npx"}}})).unwrap_err();
    assert!(error.to_string().ends_with("--mcp"));
}

#[test]
fn every_shape_and_format_gives_the_same_tool() {
    let schema = json!({"type": "object", "properties": {"to": {"type": "string", "enum": ["on", "off"]}}});
    let mcp = json!({"name": "set", "description": "Sets.", "inputSchema": schema});
    let function = json!({"name": "set", "description": "Sets.", "parameters": schema});
    let yaml =
        "tools:\n- name: set\n  description: Sets.\n  parameters:\n    to: {type: str, enum: [on, off]}\n";
    for (name, text) in [
        ("a.json", json!({"jsonrpc": "2.0", "id": 1, "result": {"tools": [mcp]}}).to_string()),
        ("a.json", json!([{"type": "function", "function": function}]).to_string()),
        ("a.JSON", json!({"model": "m", "functions": [function]}).to_string()),
        ("a.json", json!([{"name": "set", "description": "Sets.", "input_schema": schema}]).to_string()),
        ("a.jsonl", format!("\u{feff}{mcp}\r\n\r\n{function}\r\n")),
        ("deep/a.yml", yaml.to_owned()),
        ("a.json", format!("```json\n// Mine\n[{mcp}, /* more */]\n```")),
        ("a.yaml", yaml.replace(": ", ":\u{a0}")),
        ("a.yaml", format!("- spec: {function}\n  function: {{type: native, name: execute_service}}")),
    ] {
        let catalog = load(&[(name, &text)]).unwrap();
        assert_eq!(catalog.digest(), Catalog::new(vec![tool(mcp.clone())]).unwrap().digest(), "{text}");
        assert_eq!(catalog.warnings(), [""; 0]);
    }
}

#[test]
fn the_example_suite_loads_as_a_folder_and_compiles_whole() {
    let catalog = Catalog::load(&[Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/robot")]).unwrap();
    assert_eq!((catalog.len(), catalog.warnings()), (70, &[][..]));
    for tool in catalog.tools() {
        assert!(!decodes(tool.grammar_schema(), &json!({"unlisted": 1})), "{tool}");
    }
}

#[test]
fn a_broken_file_is_named_with_its_line() {
    for (name, text, place) in [
        ("a.json", "[\n{\"name\": \"a\"},\n{\"name\" \"b\"}]", "line 3"),
        ("a.json", "[\n{\"name\": \"a\"},\n{\"description\": \"b\"}]", "line 3: a tool needs a `name`"),
        ("a.json", "/* one\ntwo */ [{\"name\": NaN}]", "line 2 column 18; JSON has no NaN"),
        ("a.jsonl", "{\"name\": \"a\"}\n{\"name\": \"b\"\n{\"name\": \"c\"}", "starts at line 2"),
        ("a.yaml", "- name: a\n- name: b\n  description: \"c\" d\n", "line 3"),
    ] {
        let error = format!("{:#}", load(&[(name, text)]).unwrap_err());
        assert!(error.contains(name) && error.contains(place), "{error}");
    }
}

#[test]
fn what_cannot_be_served_is_skipped_with_a_warning() {
    let deep = |levels| format!("{}{{}}{}", "{\"not\":".repeat(levels), "}".repeat(levels));
    let text = format!(
        "[{{\"name\": \"ok\"}},\n{{\"name\": \"a\", \"parameters\": {}}},\n{{\"name\": \"b\", \"parameters\": {}}},\n{}]",
        deep(70),
        deep(100_000),
        json!({"type": "web_search"}),
    );
    let catalog = load(&[("a.json", &text), ("other.json", "{\"theme\": \"dark\"}")]).unwrap();
    assert_eq!(labels_of(&catalog), ["ok"]);
    let expected =
        ["line 2: tool `a`: the schema is nested more than 64", "line 3", "web_search", "other.json"];
    assert_eq!(catalog.warnings().len(), expected.len());
    for (warning, expected) in catalog.warnings().iter().zip(expected) {
        assert!(warning.contains(expected), "{warning}");
    }
}

#[test]
fn one_name_in_two_files_stays_two_tools() {
    let file = |about| json!([{"name": "search", "description": about}, {"name": "ping"}]).to_string();
    let catalog = load(&[("docs.json", &file("Docs")), ("web.json", &file("Web"))]).unwrap();
    assert_eq!(labels_of(&catalog), ["docs__search", "ping", "web__search"]);
    assert_eq!(catalog.find("search", Some("web")), Some(2));
    assert_eq!(catalog.find("web__search", None), Some(2));
    assert_eq!(catalog.find("search", None), None);

    let catalog = load(&[("a/tools.json", &file("Docs")), ("b/tools.json", &file("Web"))]).unwrap();
    assert_eq!(labels_of(&catalog), ["a__search", "ping", "b__search"]);
}

#[test]
fn labels_never_collide() {
    let on = |server| tool(json!({"name": "x", "server": server}));
    let catalog = Catalog::new(vec![on("a b"), on("a.b"), tool(json!({"name": "a_b__x"}))]).unwrap();
    assert_eq!(labels_of(&catalog), ["a_b__x_2", "a_b__x_3", "a_b__x"]);
}

#[test]
fn a_label_has_at_most_64_bytes_and_keeps_what_tells_it_apart() {
    let (name, long) = ("n".repeat(40), "s".repeat(38));
    let on = |name: &str, server: String| tool(json!({"name": name, "server": server}));
    let catalog = Catalog::new(vec![on(&name, format!("{long}-1")), on(&name, format!("{long}-2"))]).unwrap();
    assert_eq!(labels_of(&catalog), [1, 2].map(|n| format!("{}-{n}__{name}", &long[..20])));

    let alike = (0..12).map(|n| on(&"é".repeat(100), format!("{long}{n}{long}")));
    let catalog = Catalog::new(alike.collect()).unwrap();
    for (position, label) in labels_of(&catalog).into_iter().enumerate() {
        assert!(label.len() <= 64 && catalog.find(label, None) == Some(position), "{label}");
    }
}

#[test]
fn unquoted_values_in_yaml_take_the_type_beside_them() {
    let yaml = "name: go\nparameters:\n  room: {type: string, enum: [101, 007, 3_1, lobby], default: 101, required: yes}\n  \
                floor: {type: int, enum: ['1', 02, top], maximum: 1_000}";
    let catalog = load(&[("rooms.yaml", yaml)]).unwrap();
    let room = json!({"type": "string", "enum": ["101", "007", "3_1", "lobby"], "default": "101"});
    let floor = json!({"type": "integer", "enum": [1, 2, "top"], "maximum": 1000});
    let schema =
        json!({"type": "object", "properties": {"room": room, "floor": floor}, "required": ["room"]});
    assert_eq!(catalog.tools()[0].schema, schema);
    let [quoted, stray] = catalog.warnings() else { panic!("{:?}", catalog.warnings()) };
    assert!(
        quoted.contains(r#"["101"] are read as text"#) && stray.contains(r#"["top"] are not of its `type`"#)
    );
}

#[test]
fn a_schema_that_cannot_be_decoded_is_refused_with_the_tools_name() {
    let read = |schema: Value| Tool::from_value(&json!({"name": "t", "parameters": schema}));
    let with_next = |next: Value| json!({"properties": {"next": next}, "required": ["next"]});
    let itself = json!({"$ref": "#"});
    let wide =
        |count| json!({"properties": (0..count).map(|n| (format!("p{n}"), json!({}))).collect::<Value>()});
    let (endless, too_wide) = ("no value of it ends", "limit of 1000 properties");
    for (schema, cause) in [
        (with_next(itself.clone()), endless),
        (with_next(json!({"type": "array", "items": itself, "minItems": 1})), endless),
        (json!({"properties": {"a": with_next(json!({"allOf": [{"$ref": "#/properties/a"}]}))}}), endless),
        (wide(MAX_PROPERTIES + 1), too_wide),
        (with_next(json!({"anyOf": [wide(600), wide(600)]})), too_wide),
    ] {
        let error = format!("{:#}", read(schema).unwrap_err());
        assert!(error.starts_with("tool `t`: ") && error.ends_with(cause), "{error}");
    }
    for next in [json!({"anyOf": [itself, {"type": "null"}]}), json!({"type": "array", "items": itself})] {
        read(with_next(next)).unwrap();
    }
    assert_eq!(read(wide(MAX_PROPERTIES)).unwrap().grammar_schema().loosened, []);
}

#[test]
fn dialects_become_json_schema() {
    for (written, normal) in [
        (json!({"type": "list(str)"}), json!({"type": "array", "items": {"type": "string"}})),
        (json!({"type": "Optional[float]"}), json!({"type": ["number", "null"]})),
        (json!({"type": "any", "description": null}), json!({})),
        (json!("int"), json!({"type": "integer"})),
        (json!({"type": "string", "nullable": true}), json!({"type": ["string", "null"]})),
        (json!({"additionalProperties": "false"}), json!({"additionalProperties": false})),
        (json!({"type": "bool", "default": "False"}), json!({"type": "boolean", "default": false})),
        (json!({"minimum": 0, "exclusiveMinimum": true}), json!({"exclusiveMinimum": 0})),
        (json!({"items": [{"type": "str"}]}), json!({"prefixItems": [{"type": "string"}]})),
        (json!({"type": "array", "enum": ["a"]}), json!({"type": "array", "items": {"enum": ["a"]}})),
        (json!({"type": "boolean", "enum": ["yes"]}), json!({"type": "string", "enum": ["yes"]})),
        (
            json!({"properties": {"a": {"required": true}}}),
            json!({"properties": {"a": {}}, "required": ["a"]}),
        ),
        (
            json!({"properties": {"type": {"const": {"type": "str"}}}}),
            json!({"properties": {"type": {"const": {"type": "str"}}}}),
        ),
    ] {
        assert_eq!(normal_schema(&written).unwrap(), normal);
    }
}

#[test]
fn what_the_grammar_cannot_express_is_listed_and_validated() {
    for (keyword, schema, good, bad) in [
        ("not", json!({"type": "string", "not": {"const": "a"}}), json!("b"), json!("a")),
        ("pattern", json!({"type": "string", "pattern": "^(?!x)\\w+$"}), json!("a"), json!("x")),
        ("maxLength", json!({"type": "string", "maxLength": 2000}), json!("a"), json!("a".repeat(2001))),
        ("uniqueItems", json!({"type": "array", "uniqueItems": true}), json!([1, 2]), json!([1, 1])),
        ("oneOf", json!({"oneOf": [{"type": "number"}, {"type": "integer"}]}), json!(1.5), json!(1)),
    ] {
        let tool = taking(schema);
        let grammar = tool.grammar_schema();
        let listed: Vec<_> = grammar.loosened.iter().map(|loose| (&*loose.keyword, &*loose.path)).collect();
        assert_eq!(listed, [(keyword, "/properties/x")]);
        assert!(decodes(grammar, &json!({"x": good})) && decodes(grammar, &json!({"x": bad})), "{keyword}");
        assert_eq!(tool.validate(&json!({"x": good})), Ok(()));
        assert!(tool.validate(&json!({"x": bad})).unwrap_err().starts_with("`x`: "), "{keyword}");
    }
}

#[test]
fn what_the_grammar_can_express_is_enforced() {
    let listing = |name: &str| json!({"type": "object", "properties": {name: {"type": "integer"}}});
    let tree = json!({"type": "object", "properties": {"next": {"$ref": "#/properties/x"}}});
    let either =
        json!({"properties": {"a": {}, "b": {}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]});
    for (schema, good, bad) in [
        (json!({"type": "string", "pattern": "\\d\\d"}), json!("a12b"), json!("a1b")),
        (json!({"type": "int", "maximum": 5}), json!(5), json!(6)),
        (json!({"anyOf": [{"not": {}}, {"enum": ["a"]}]}), json!("a"), json!("b")),
        (listing("a"), json!({"a": 1}), json!({"b": 1})),
        (json!({"allOf": [listing("a"), listing("b")]}), json!({"a": 1, "b": 2}), json!({"a": 1, "c": 2})),
        (json!({"anyOf": [listing("a"), listing("b")]}), json!({"b": 2}), json!({"a": 1, "b": 2})),
        (either, json!({"a": 1, "b": 2}), json!({})),
        (tree, json!({"next": {"next": {}}}), json!({"next": {"other": {}}})),
        (json!({"type": "dict"}), json!({"any": ["thing"]}), json!([])),
        (json!({"properties": {"a": {}}, "required": ["b"]}), json!({"b": 1}), json!({"b": 1, "c": 1})),
    ] {
        let tool = taking(schema.clone());
        assert_eq!(tool.grammar_schema().loosened, [], "{schema}");
        assert!(decodes(tool.grammar_schema(), &json!({"x": good})), "{schema}");
        assert!(!decodes(tool.grammar_schema(), &json!({"x": bad})), "{schema}");
    }
}

#[test]
fn a_tool_without_parameters_takes_no_arguments() {
    let tool = tool(json!({"name": "t", "description": null}));
    assert!(decodes(tool.grammar_schema(), &json!({})) && !decodes(tool.grammar_schema(), &json!({"a": 1})));
}

#[test]
fn references_that_cannot_be_followed_are_dropped_and_reported() {
    for reference in ["https://example.invalid/a.json", "other.json", "#/$defs/missing", "#/properties/x"] {
        let tool = taking(json!({"type": "integer", "$ref": reference}));
        assert!(tool.repairs[0].starts_with("`$ref` of `/properties/x`"), "{reference}");
        assert!(tool.validate(&json!({"x": 1})).is_ok() && tool.validate(&json!({"x": "a"})).is_err());
    }
}

#[test]
fn a_reference_may_name_a_generic_type() {
    let schema = json!({"$ref": "#/$defs/Page[a b]", "$defs": {"Page[a b]": {"type": "integer"}}});
    assert!(validate(&schema, &json!(1)).is_ok() && validate(&schema, &json!("a")).is_err());
    assert!(!decodes(&grammar_schema(&schema).unwrap(), &json!("a")));
}

#[test]
fn a_broken_pattern_leaves_the_rest_checked() {
    let tool = taking(json!({"type": "string", "pattern": "(", "maxLength": 2}));
    assert_eq!(tool.grammar_schema().loosened[0].keyword, "pattern");
    assert!(tool.validate(&json!({"x": "ab"})).is_ok() && tool.validate(&json!({"x": "abc"})).is_err());
}

/// Keywords paired with values at random, so most are malformed or contradict each other.
fn awkward_schema() -> impl Strategy<Value = Value> {
    let keywords = "type properties required items additionalItems enum const anyOf oneOf allOf not $ref $defs \
        pattern format minimum maximum exclusiveMinimum multipleOf minLength maxLength minItems maxItems \
        additionalProperties patternProperties minProperties nullable dependencies id x-guidance a";
    let keyword = prop::sample::select(keywords.split(' ').collect::<Vec<_>>());
    let plain = json!([null, true, false, 0, 3, -1, 0.1, 1e30]);
    let texts =
        json!(["str", "object", "array", "int", "a", "(", "#", "#/$defs/a", "#/properties/a", "date"]);
    let leaves = [plain, texts, json!([[], ["a"], {}])].map(|list| list.as_array().unwrap().clone());
    prop::sample::select(leaves.concat()).prop_recursive(4, 40, 5, move |inner| {
        let pairs = prop::collection::vec((keyword.clone(), inner.clone()), 0..5);
        prop_oneof![3 => pairs.prop_map(Value::from_iter), 1 => prop::collection::vec(inner, 0..3).prop_map(Value::from)]
    })
}

proptest! {
    #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_schema_gives_a_grammar_and_a_validator(schema in awkward_schema()) {
        let normal = normal_schema(&schema).unwrap();
        prop_assert_eq!(&normal_schema(&normal).unwrap(), &normal);
        // This panics if the grammar does not compile.
        decodes(&grammar_schema(&schema).unwrap(), &json!({}));
        let verdict = validate(&schema, &json!({"a": [1]}));
        prop_assert!(!verdict.as_ref().is_err_and(|error| error.contains("cannot be checked")), "{verdict:?}");
    }
}
