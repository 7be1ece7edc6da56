use std::path::Path;
use std::sync::{Arc, LazyLock};

use serde_json::{Value, json};

use super::rank::Ranking;
use super::*;
use crate::catalog::{Catalog, Tool};
use crate::chat::{Message, Role};

static EMBEDDER: LazyLock<Arc<Embedder>> =
    LazyLock::new(|| Arc::new(Embedder::load(&crate::models::embedder(None).unwrap()).unwrap()));

fn catalog(tools: Value) -> Arc<Catalog> {
    let tools = tools.as_array().unwrap().iter().map(|tool| Arc::new(Tool::from_value(tool).unwrap()));
    Arc::new(Catalog::new(tools.collect()).unwrap())
}

fn household() -> Value {
    json!([
        {"name": "get_weather", "description": "Get the weather forecast for a city."},
        {"name": "setTimer", "description": "Start a countdown timer."},
        {"name": "send_email", "description": "Send an e-mail to a contact."},
        {"name": "find_contact", "description": "Look up a person in the address book."},
        {"name": "play_music", "description": "Play a song, album or artist."},
        {"name": "set_volume", "description": "Change the volume of the speaker."},
        {"name": "run_scene", "parameters": {"scene": {"enum": ["movie_night", "good_morning"]}}},
        {"name": "zx9", "description": "Relay 4.", "examples": ["feed the cat"]},
        {"name": "huoche", "description": "查询火车票"},
    ])
}

fn build(tools: Value, cache: &VectorCache, persist: Persist) -> Index {
    Index::build(catalog(tools), EMBEDDER.clone(), cache, persist, &|| false).unwrap()
}

fn index(tools: Value) -> Index {
    let folder = tempfile::tempdir().unwrap();
    build(tools, &VectorCache::open_in(folder.path(), &EMBEDDER), Persist::MemoryOnly)
}

fn ask(index: &Index, request: &str) -> Ranking {
    index.rank(&[Message::new(Role::User, request)], &RankOptions::default()).unwrap()
}

fn names<'a>(index: &'a Index, candidates: &[Candidate]) -> Vec<&'a str> {
    candidates.iter().map(|candidate| index.catalog().label(candidate.tool)).collect()
}

/// Whether these tools index without embedding anything: cancellation is checked before any embedding.
fn is_cached(tools: Value, cache: &VectorCache) -> bool {
    Index::build(catalog(tools), EMBEDDER.clone(), cache, Persist::MemoryOnly, &|| true).is_ok()
}

fn cache_file(folder: &Path) -> std::path::PathBuf {
    folder.read_dir().unwrap().next().unwrap().unwrap().path()
}

#[test]
fn the_hashed_embedder_relates_texts_by_their_stems() {
    let texts = ["lock the door", "Doors, locking", "open the door", "play some music", "the"];
    let vectors = Embedder::hashed().embed(&texts).unwrap();
    let cosine = |a: usize, b: usize| vectors[a].iter().zip(&vectors[b]).map(|(x, y)| x * y).sum::<f32>();
    for (a, b, expected) in [(0, 1, 1.0), (0, 2, 0.5), (0, 3, 0.0), (0, 4, 0.0), (4, 4, 1.0)] {
        assert!((cosine(a, b) - expected).abs() < 1e-6, "{:?} and {:?}", texts[a], texts[b]);
    }
}

#[test]
fn vectors_match_the_reference_implementation_in_any_batch() {
    // From the model's ONNX export under ONNX Runtime, with mean pooling.
    let reference = [0.05763, 0.11175, -0.08787, 0.02514, 0.02163, 0.01080];
    let long = "word ".repeat(100_000);
    for batch in [vec!["How much battery is left?"], vec!["How much battery is left?", "", &long]] {
        let vector = &EMBEDDER.embed(&batch).unwrap()[0];
        let is_close = vector.iter().zip(reference).all(|(a, b): (_, f32)| (a - b).abs() < 1e-4);
        assert!(is_close, "{:?}", &vector[..4]);
    }
    assert_eq!([EMBEDDER.count_tokens("hello"), EMBEDDER.count_tokens(&long)], [3, 256]);
}

#[test]
fn tools_are_found_by_meaning_name_choice_example_and_unspaced_text() {
    let index = index(household());
    for (request, tool) in [
        ("will it rain tomorrow?", "get_weather"),
        ("timers", "setTimer"),
        ("it's movie night", "run_scene"),
        ("my kitten is hungry", "zx9"),
        ("明天去北京的火车票", "huoche"),
    ] {
        assert_eq!(names(&index, &ask(&index, request).candidates)[0], tool, "{request}");
    }
}

#[test]
fn ties_follow_the_catalog_and_any_query_gets_a_full_list() {
    let twins = index(json!([{"name": "ping", "server": "b"}, {"name": "ping", "server": "a"}]));
    for request in ["ping", "", "?!", "\0", &"and then, 一 ".repeat(100_000)] {
        let ranking = ask(&twins, request);
        assert!(ranking.candidates.iter().all(|candidate| candidate.score.is_finite()));
        assert_eq!(ranking.candidates.len(), 2);
    }
    assert_eq!(names(&twins, &ask(&twins, "ping").candidates), ["b__ping", "a__ping"]);
    assert_eq!(ask(&index(json!([])), "ping").candidates, []);
}

#[test]
fn only_an_edited_tool_is_embedded_again() {
    let folder = tempfile::tempdir().unwrap();
    let first = build(household(), &VectorCache::open_in(folder.path(), &EMBEDDER), Persist::Disk);
    let cache = VectorCache::open_in(folder.path(), &EMBEDDER);
    assert!(
        is_cached(household(), &cache) && is_cached(json!(household().as_array().unwrap()[2..5]), &cache)
    );
    assert_eq!(ask(&build(household(), &cache, Persist::Disk), "rain"), ask(&first, "rain"));

    let mut edited = household();
    edited[0]["description"] = "Tell the temperature outside.".into();
    assert!(!is_cached(edited.clone(), &cache));
    build(json!([edited[0]]), &cache, Persist::Disk);
    assert!(is_cached(edited, &cache));
}

#[test]
fn a_request_s_tools_are_cached_in_memory_only() {
    let folder = tempfile::tempdir().unwrap();
    let cache = VectorCache::open_in(folder.path(), &EMBEDDER);
    build(household(), &cache, Persist::MemoryOnly);
    assert!(is_cached(household(), &cache));
    assert!(!is_cached(household(), &VectorCache::open_in(folder.path(), &EMBEDDER)));
}

#[test]
fn a_damaged_cache_is_rebuilt() {
    let folder = tempfile::tempdir().unwrap();
    let open = || VectorCache::open_in(folder.path(), &EMBEDDER);
    let expected = ask(&build(household(), &open(), Persist::Disk), "rain");
    // The header, the file's length, and one byte of one vector.
    let damages: [fn(&mut Vec<u8>); 3] = [
        |file| file[..64].fill(7),
        |file| file.truncate(5000),
        |file| *file.iter_mut().nth_back(99).unwrap() ^= 0x55,
    ];
    for damage in damages {
        let mut bytes = std::fs::read(cache_file(folder.path())).unwrap();
        damage(&mut bytes);
        std::fs::write(cache_file(folder.path()), bytes).unwrap();
        assert!(!is_cached(household(), &open()));
        assert_eq!(ask(&build(household(), &open(), Persist::Disk), "rain"), expected);
        assert!(is_cached(household(), &open()));
    }
}

#[test]
fn an_unwritable_cache_falls_back_to_memory() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let cache = VectorCache::open_in(&file.path().join("below a file"), &EMBEDDER);
    build(household(), &cache, Persist::Disk);
    assert!(is_cached(household(), &cache));
}

#[test]
fn concurrent_writers_lose_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let open = || VectorCache::open_in(folder.path(), &EMBEDDER);
    std::thread::scope(|scope| {
        for part in household().as_array().unwrap().chunks(2).map(|part| json!(part)) {
            scope.spawn(|| build(part, &open(), Persist::Disk));
        }
    });
    assert!(is_cached(household(), &open()));
}

fn converse(index: &Index, messages: Value) -> Ranking {
    index.rank(&crate::chat::parse_messages(&messages).unwrap(), &RankOptions::default()).unwrap()
}

/// A request, the call that answered it, and its result.
fn exchange(request: &str, tool: &str) -> Vec<Value> {
    vec![
        json!({"role": "user", "content": request}),
        json!({"role": "assistant", "tool_calls": [{"function": {"name": tool}}]}),
        json!({"role": "tool", "content": "ok"}),
    ]
}

#[test]
fn several_requests_each_get_their_tool() {
    let index = index(household());
    let ranking = ask(&index, "Play a song by Simon and Garfunkel, then start a timer for the eggs");
    let clauses = ranking.clauses.iter().map(|clause| (&*clause.text, names(&index, &clause.candidates)[0]));
    assert_eq!(
        clauses.collect::<Vec<_>>(),
        [("Play a song by Simon and Garfunkel", "play_music"), ("start a timer for the eggs", "setTimer")]
    );
    let first_two = &names(&index, &ranking.candidates)[..2];
    assert!(first_two.contains(&"play_music") && first_two.contains(&"setTimer"));
    assert_eq!(ask(&index, "I love jazz. Play an album by Simon and Garfunkel, please").clauses, []);
}

#[test]
fn after_a_result_the_next_request_comes_first() {
    let index = index(household());
    for (done, next) in [("play_music", "setTimer"), ("setTimer", "play_music")] {
        let ranking = converse(&index, exchange("Play a song and start a timer", done).into());
        assert_eq!(names(&index, &ranking.candidates)[..2], [next, done]);
        assert_eq!(ranking.clauses[0].is_served, done == "play_music");
    }
}

#[test]
fn a_follow_up_keeps_the_topic_and_a_new_request_leaves_it() {
    let index = index(household());
    for (request, tool) in [("and in Oslo?", "get_weather"), ("mail Ann that I am late", "send_email")] {
        let mut messages = exchange("Is it raining in Rome?", "get_weather");
        messages.push(json!({"role": "user", "content": request}));
        let ranking = converse(&index, messages.into());
        let names = names(&index, &ranking.candidates);
        assert!(names[0] == tool && names[..4].contains(&"get_weather"), "{request}: {names:?}");
    }
}

#[test]
fn a_reply_takes_its_goal_from_the_question() {
    let index = index(household());
    let messages = json!([
        {"role": "system", "content": "You play music, songs and albums."},
        {"role": "user", "content": "The pasta is in."},
        {"role": "assistant", "content": "Shall I start a countdown?"},
        {"role": "user", "content": "sure"},
    ]);
    assert_eq!(names(&index, &converse(&index, messages).candidates)[0], "setTimer");
}

#[test]
fn once_a_reply_has_gone_into_a_call_the_request_behind_the_questions_comes_first() {
    let index = index(household());
    let mut messages = vec![
        json!({"role": "user", "content": "Put on some music."}),
        json!({"role": "assistant", "content": "Shall I match it to the weather?"}),
        json!({"role": "user", "content": "yes"}),
        json!({"role": "assistant", "content": "The weather forecast of which city?"}),
    ];
    messages.extend(exchange("The weather in Rome", "get_weather"));
    assert_eq!(names(&index, &converse(&index, messages.into()).candidates)[0], "play_music");
}

#[test]
fn a_yes_or_no_question_goes_to_the_tool_that_reads() {
    let index = index(json!([
        {"name": "open_valve", "description": "Open a water valve."},
        {"name": "valve_state", "description": "Returns the position of a water valve."},
    ]));
    let first = |request| names(&index, &ask(&index, request).candidates)[0];
    assert_eq!(
        ["Is the water valve open?", "Can you open the water valve?"].map(first),
        ["valve_state", "open_valve"]
    );
}
