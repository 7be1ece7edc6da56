//! Appraisals and calls with the default model's adapter.

use std::time::{Duration, Instant};

use super::rig::Rig;
use super::*;
use crate::base::cancel::Cancel;

const KITCHEN: &str = "Set the kitchen light to 40";
/// The log-odds by which an appraisal may move when the same tokens are evaluated in other batches.
const NOISE: f32 = 0.75;

fn rig() -> Rig {
    Rig::new("granite", |_| {})
}

fn light() -> ToolDefinition {
    let properties = json!({"room": {"enum": ["kitchen", "hall"]}, "level": {"type": "integer", "minimum": 0, "maximum": 99}});
    tool("set_light", "Sets the brightness of a room's light.", properties)
}

fn weather() -> ToolDefinition {
    tool("get_weather", "Tells the weather in a city.", json!({"city": {"type": "string"}}))
}

fn call<'a>(tool: &'a ToolDefinition, request: Option<&'a str>) -> TunedCall<'a> {
    TunedCall {
        name: &tool.name,
        schema: &tool.parameters,
        nullable: &["room", "level", "city"],
        request,
        max_tokens: 128,
    }
}

impl Rig {
    fn tuned(&self, messages: &[Message], tool: &ToolDefinition) -> TunedPrompt {
        self.engine.prompter().tuned_prompt(messages, tool, true).unwrap()
    }

    /// A request of one appraisal.
    fn appraise(&mut self, messages: &[Message], tool: &ToolDefinition) -> (f32, Usage) {
        let mut run = Run { fresh: true, ..Run::default() };
        let log_odds = self.engine.appraise_tuned(&self.tuned(messages, tool), None, &mut run).unwrap().call;
        self.engine.end_request();
        (log_odds, run.usage)
    }

    /// A request of one call.
    fn call(&mut self, request: &str, tool: &ToolDefinition, call: TunedCall) -> (TunedOutput, Usage) {
        let mut run = Run { fresh: true, ..Run::default() };
        let output = self.engine.call_tuned(&self.tuned(&[user(request)], tool), &call, &mut run).unwrap();
        self.engine.end_request();
        (output, run.usage)
    }
}

#[test]
fn a_warm_appraisal_is_the_cold_one_whatever_came_between() {
    // Its block is long enough to share positions with the opening.
    let long = tool("read", &"Reads one page of a book aloud. ".repeat(32), json!({}));
    let messages = [Message::new(Role::System, "You run a house."), user(KITCHEN)];
    for kv_type in [KvType::F16, KvType::Q8] {
        let mut rig = Rig::new("granite", |settings| settings.kv_type = kv_type);
        let (cold, usage) = rig.appraise(&messages, &light());
        assert_eq!((usage.cold, usage.cached_tokens, usage.evaluated_tokens), (true, 0, usage.prompt_tokens));
        assert!(cold > 2.0 && rig.appraise(&messages, &long).0 < -2.0, "{kv_type:?}");
        let live = rig.tuned(&messages, &light()).live.len();
        let disturbances: [fn(&mut Rig); 3] =
            [|_| {}, |rig| _ = rig.appraise(&[user("Hi")], &light()), |rig| _ = rig.ask("", "Hi")];
        for disturb in disturbances {
            disturb(&mut rig);
            let (warm, usage) = rig.appraise(&messages, &light());
            assert!((warm - cold).abs() < NOISE, "{kv_type:?}: {warm} and {cold}");
            assert_eq!((usage.cold, usage.passes, usage.evaluated_tokens), (false, 1, live));
            assert_eq!(usage.cached_tokens + live, usage.prompt_tokens);
        }
    }
}

#[test]
fn an_ordinary_prompt_gets_the_stock_weights_after_a_tuned_one() {
    let mut rig = rig();
    let before = rig.ask("", KITCHEN);
    rig.appraise(&[user(KITCHEN)], &light());
    let after = rig.ask("", KITCHEN);
    rig.assert_same(&after, &before);
}

#[test]
fn only_what_changed_is_evaluated_again() {
    let mut rig = rig();
    let rules = "Be brief, and be kind to the guests. ".repeat(8);
    let under = |ending: &str| vec![Message::new(Role::System, format!("{rules}{ending}")), user(KITCHEN)];
    let beyond_live = |rig: &mut Rig, messages: &[Message], tool: &ToolDefinition| {
        let (prompt, mut run) = (rig.tuned(messages, tool), Run::default());
        rig.engine.appraise_tuned(&prompt, None, &mut run).unwrap();
        rig.engine.end_request();
        (run.usage.evaluated_tokens - prompt.live.len(), prompt)
    };
    let mut run = Run::default();
    rig.engine.warm_tuned(&light(), &under("Monday")[..1], true, &mut run).unwrap();
    assert_eq!(beyond_live(&mut rig, &under("Monday"), &light()).0, 0);

    let changed = ToolDefinition { description: "Dims a light.".into(), ..light() };
    let (tokens, prompt) = beyond_live(&mut rig, &under("Monday"), &changed);
    assert_eq!(tokens, prompt.block_tokens());

    let (tokens, prompt) = beyond_live(&mut rig, &under("Friday"), &light());
    assert_eq!(tokens, prompt.context[0].len() - 64, "the system text's last segment");

    let mut longer = under("Friday");
    longer.extend([Message::new(Role::Assistant, "Done."), user("And the hall")]);
    let (tokens, prompt) = beyond_live(&mut rig, &longer, &light());
    assert_eq!(tokens, prompt.context[1].len());
    assert_eq!(rig.appraise(&longer, &light()).1.evaluated_tokens, tokens + prompt.live.len(), "a fresh run");

    // Blocks are on disk, and nothing from a request is.
    rig.restart();
    let (tokens, prompt) = beyond_live(&mut rig, &under("Friday"), &changed);
    assert_eq!(tokens, prompt.context[0].len());
}

#[test]
fn a_plain_request_takes_one_pass_and_a_second_round_keeps_the_request() {
    let (mut rig, light, weather) = (rig(), light(), weather());
    let request = "Set the kitchen light to 40, then tell me the weather in Oslo";
    let mut messages = vec![user(request)];
    for tool in [&light, &weather] {
        rig.engine.warm_tuned(tool, &[], true, &mut Run::default()).unwrap();
    }
    let (mut run, call) = (Run::default(), call(&light, Some(request)));
    let prompt = rig.tuned(&messages, &light);
    let first = rig.engine.appraise_tuned(&prompt, Some((&call, usize::MAX)), &mut run).unwrap().call;
    let other = rig.engine.appraise_tuned(&rig.tuned(&messages, &weather), None, &mut run).unwrap().call;
    assert!(first > other.max(0.0), "{first} and {other}");
    let output = rig.engine.call_tuned(&prompt, &call, &mut run).unwrap();
    assert_eq!(output.arguments, Some(json!({"room": "kitchen", "level": 40})));
    assert!(output.another_follows > 0.0, "{output:?}");
    assert_eq!(run.usage.passes, 2, "one for each appraisal");

    messages.push(called(&[(&light.name, output.arguments.unwrap())]));
    let evaluated = run.usage.evaluated_tokens;
    let again = rig.engine.appraise_tuned(&rig.tuned(&messages, &light), None, &mut run).unwrap().call;
    assert_eq!(
        run.usage.evaluated_tokens - evaluated,
        rig.tuned(&messages, &light).live.len() - prompt.live.len()
    );
    let next = rig.engine.appraise_tuned(&rig.tuned(&messages, &weather), None, &mut run).unwrap().call;
    assert!(next > again.max(0.0), "{next} and {again}");
    rig.engine.end_request();
    assert!((rig.appraise(&messages, &weather).0 - next).abs() < NOISE);
}

#[test]
fn guessing_changes_no_call_and_values_are_copied_whole() {
    let note = tool("send_text", "Sends a text message.", json!({"text": {"type": "string"}}));
    let order = tool("track_order", "Tracks an order.", json!({"number": {"type": "integer"}}));
    let mut rig = rig();
    for (tool, request, arguments) in [
        (&light(), KITCHEN, json!({"room": "kitchen", "level": 40})),
        (&weather(), "What's the weather in Plzeň?", json!({"city": "Plzeň"})),
        (&weather(), "Is it raining in Malmö?", json!({"city": "Malmö"})),
        (&note, "Text \"see you soon 🎉\"", json!({"text": "see you soon 🎉"})),
        (&note, "Text \"Chloë needs crème fraîche\"", json!({"text": "Chloë needs crème fraîche"})),
        (&order, "Track order 9007199254740993123", json!({"number": 9_007_199_254_740_993_123_u64})),
    ] {
        rig.engine.warm_tuned(tool, &[], true, &mut Run::default()).unwrap();
        let [(guessed, fewer), (plain, more)] =
            [Some(request), None].map(|words| rig.call(request, tool, call(tool, words)));
        assert_eq!([&guessed.arguments, &plain.arguments], [&Some(arguments); 2]);
        assert!(guessed.another_follows < 0.0 && fewer.passes < more.passes, "{request}: {fewer:?}");
    }
}

#[test]
fn a_value_may_be_missing_bent_or_cut_off() {
    let (mut rig, weather, light) = (rig(), weather(), light());
    let open = call(&weather, None);
    assert_eq!(rig.call("What's the weather?", &weather, open).0.arguments, Some(json!({"city": null})));
    let (output, _) = rig.call("What's the weather?", &weather, TunedCall { nullable: &[], ..open });
    assert!(output.arguments.is_some_and(|arguments| arguments["city"].is_string()));

    let (output, usage) = rig.call("Weather in Oslo?", &weather, TunedCall { max_tokens: 3, ..open });
    assert_eq!((output.arguments, usage.completion_tokens), (None, 3));

    let (output, _) =
        rig.call("Set the hall light to 150", &light, TunedCall { nullable: &[], ..call(&light, None) });
    assert!(output.odds["room"].forbidden < 0.2 && output.odds["level"].forbidden > 0.5, "{output:?}");
}

#[test]
fn cancellation_and_a_cache_that_is_off_leave_nothing_wrong() {
    let messages = [Message::new(Role::System, "You run a house."), user(KITCHEN)];
    let mut rig = Rig::new("granite", |settings| {
        (settings.device, settings.device_cache_bytes) =
            (Device::select(DeviceChoice::Auto).unwrap(), 64 << 20)
    });
    let (reference, _) = rig.appraise(&messages, &light());
    // Where each deadline falls depends on the machine; the answer after it must not.
    for millis in [0, 10, 60, 250] {
        let cancel = Cancel::at(Instant::now() + Duration::from_millis(millis));
        let tool = ToolDefinition { name: format!("tool{millis}"), ..weather() };
        let result = rig.engine.appraise_tuned(
            &rig.tuned(&messages, &tool),
            None,
            &mut Run { cancel, ..Run::default() },
        );
        assert!(matches!(result, Err(Error::Cancelled)) || (millis > 0 && result.is_ok()));
        rig.engine.end_request();
        assert!((rig.appraise(&messages, &light()).0 - reference).abs() < NOISE);
    }
    (rig.settings.prefix_cache_bytes, rig.settings.prefix_disk_bytes) = (0, 0);
    rig.settings.context_tokens = 512;
    rig.restart();
    assert!((rig.appraise(&messages, &light()).0 - reference).abs() < NOISE);
    let long = rig.tuned(&[user(&KITCHEN.repeat(80))], &light());
    let result = rig.engine.call_tuned(&long, &call(&light(), None), &mut Run::default());
    assert!(matches!(result, Err(Error::DoesNotFit { context_tokens: 512, .. })));
}

#[test]
fn a_damaged_or_foreign_adapter_is_an_error() {
    let (tiny, mut granite) = (Rig::new("llama", |_| {}), granite());
    let error = |llm: &Llm| format!("{:#}", Engine::load(llm, &tiny.settings).err().unwrap());
    let foreign = error(&Llm { adapter: granite.adapter.clone(), ..tiny.llm.clone() });
    assert!(foreign.contains("does not suit llama") && foreign.contains("mismatch"), "{foreign}");
    granite.adapter.as_mut().unwrap().sha256 = "0".repeat(64);
    assert!(error(&granite).contains("router.gguf is damaged"));
}
