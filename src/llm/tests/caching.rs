//! The prefix cache saves work and changes nothing else.

use std::time::{Duration, Instant};

use super::rig::{Reply, Rig, TINY};
use super::*;
use crate::base::cancel::Cancel;

const SYSTEM: &str = "You run a house.";
const KITCHEN: &str = "Set the kitchen light to 40";
const HALL: &str = "Dim the hall to 15, please";

/// The reply of an engine that has seen nothing before.
fn cold(name: &'static str, system: &str, request: &str) -> Reply {
    let reply = Rig::new(name, |_| {}).ask(system, request);
    assert_eq!((reply.usage.cached_tokens, reply.usage.cold), (0, true));
    reply
}

/// A system prompt of several segments.
fn rules(count: usize, ending: &str) -> String {
    (0..count).map(|n| format!("Rule {n} is {}. ", n * n)).chain([ending.into()]).collect()
}

#[test]
fn the_tiny_models_notice_a_wrong_prefix() {
    for name in TINY {
        let mut rig = Rig::new(name, |_| {});
        let [a, b] =
            [SYSTEM, "We own three ships"].map(|system| rig.ask(&system.repeat(8), KITCHEN).margin());
        assert!((a - b).abs() > 2.0 * rig.noise(), "{name}: {a} and {b}");
    }
}

#[test]
fn memory_and_disk_give_the_cold_answer() {
    for name in TINY.into_iter().chain(["granite"]) {
        let mut rig = Rig::new(name, |_| {});
        let (reference, stable) = (rig.ask(SYSTEM, KITCHEN), rig.prompt(SYSTEM, KITCHEN).stable);
        let disturbances: [fn(&mut Rig); 3] = [
            |rig| _ = rig.ask(SYSTEM, HALL),
            |rig| {
                let tools = std::mem::replace(&mut rig.tools, vec![tool("stop", "Stops.", json!({}))]);
                rig.ask(SYSTEM, HALL);
                rig.tools = tools;
            },
            Rig::restart,
        ];
        for disturb in disturbances {
            disturb(&mut rig);
            let reply = rig.ask(SYSTEM, KITCHEN);
            rig.assert_same(&reply, &reference);
            assert!(!reply.usage.cold && reply.usage.cached_tokens >= stable, "{name}: {:?}", reply.usage);
            assert!(reply.usage.evaluated_tokens + stable / 2 < reference.usage.evaluated_tokens, "{name}");
        }
    }
}

#[test]
fn a_cache_that_evicts_or_is_off_gives_the_cold_answer() {
    for name in TINY {
        let systems = [0, 1, 2].map(|n| format!("House {n}. {}", rules(30, "")));
        let references = systems.each_ref().map(|system| cold(name, system, KITCHEN));
        for bytes in [0, 30_000, 300_000, 900_000] {
            let mut rig = Rig::new(name, |settings| {
                (settings.prefix_cache_bytes, settings.prefix_disk_bytes) = (bytes, 0)
            });
            for n in [0, 1, 0, 2, 1] {
                let reply = rig.ask(&systems[n], KITCHEN);
                rig.assert_same(&reply, &references[n]);
                assert!(bytes > 0 || reply.usage.cold, "{name}");
            }
        }
    }
}

#[test]
fn long_system_prompts_share_their_common_start() {
    for name in TINY {
        let mut rig = Rig::new(name, |_| {});
        let (monday, friday) = (rules(50, "It is Monday."), rules(50, "It is Friday."));
        rig.ask(&monday, KITCHEN);
        rig.ask(SYSTEM, HALL);
        let reply = rig.ask(&friday, KITCHEN);
        rig.assert_same(&reply, &cold(name, &friday, KITCHEN));
        // Only plain attention can be cut in the middle.
        assert_eq!(reply.usage.cached_tokens, if name == "llama" { 768 } else { 0 }, "{name}");
    }
}

#[test]
fn a_context_that_grows_gives_the_cold_answer() {
    for name in TINY {
        let (mut rig, long) = (Rig::new(name, |_| {}), rules(130, KITCHEN));
        let first = rig.ask(SYSTEM, KITCHEN);
        assert!(first.usage.prompt_tokens < 1024);
        let grown = rig.ask(SYSTEM, &long);
        assert!(grown.usage.prompt_tokens > 2048 && !grown.usage.cold, "{name}: {:?}", grown.usage);
        rig.assert_same(&grown, &cold(name, SYSTEM, &long));
        for (request, reference) in [(KITCHEN, &first), (&long, &grown)] {
            let again = rig.ask(SYSTEM, request);
            rig.assert_same(&again, reference);
        }
    }
}

#[test]
fn a_request_cancelled_at_any_moment_leaves_nothing_wrong() {
    for name in TINY {
        let system = rules(20, "");
        let reference = cold(name, &system, KITCHEN);
        // Where each deadline falls depends on the machine; the answer after it must not.
        for micros in [0, 1_000, 3_000, 10_000, 30_000] {
            let mut rig = Rig::new(name, |_| {});
            rig.ask(SYSTEM, HALL);
            let prompt = rig.prompt(&system, KITCHEN);
            let cancel = Cancel::at(Instant::now() + Duration::from_micros(micros));
            let result = rig.run(&prompt, KITCHEN, Run { cancel, ..Run::default() });
            assert!(matches!(result, Err(Error::Cancelled)) || (micros > 0 && result.is_ok()), "{name}");
            let reply = rig.ask(&system, KITCHEN);
            rig.assert_same(&reply, &reference);
        }
    }
}

#[test]
fn a_failed_decode_caches_nothing() {
    for name in TINY {
        let mut rig = Rig::new(name, |_| {});
        let mut prompt = rig.prompt(SYSTEM, KITCHEN);
        // llama.cpp refuses the last batch, for a token that is not in the vocabulary.
        *prompt.tokens.last_mut().unwrap() = 1 << 20;
        assert!(matches!(rig.run(&prompt, KITCHEN, Run::default()), Err(Error::Failed(_))), "{name}");
        let reference = cold(name, SYSTEM, KITCHEN);
        let mut after = Rig::new(name, |_| {});
        _ = after.run(&prompt, KITCHEN, Run::default());
        let reply = after.ask(SYSTEM, KITCHEN);
        after.assert_same(&reply, &reference);

        rig.restart();
        assert_eq!(rig.ask(SYSTEM, KITCHEN).usage.cached_tokens, 0, "{name}: the disk has a state");
    }
}

#[test]
fn warming_and_appraising_first_give_the_cold_answer() {
    let appraise = |rig: &mut Rig, system: &str, run: &mut Run| {
        let (prompt, messages) =
            (rig.prompt(system, KITCHEN), [Message::new(Role::System, system), user(KITCHEN)]);
        let words = rig.engine.prompter().request_span(&prompt, &messages, &rig.tools).unwrap();
        let tool = Callable { name: &rig.tools[0].name, schema: &rig.tools[0].parameters };
        let (appraisal, likelihood) = rig.engine.appraise(&prompt, Some(tool), words, run).unwrap();
        (appraisal.margin, likelihood)
    };
    for name in TINY {
        let (_, cold_likelihood) = appraise(&mut Rig::new(name, |_| {}), SYSTEM, &mut Run::default());
        let (mut rig, reference, mut run) =
            (Rig::new(name, |_| {}), cold(name, SYSTEM, KITCHEN), Run::default());
        rig.engine.warm(Lane::Short, &rig.prompt(SYSTEM, ""), &mut Run::default()).unwrap();
        let (margin, likelihood) = appraise(&mut rig, SYSTEM, &mut run);
        assert!(!run.usage.cold && (margin - reference.margin()).abs() < rig.noise(), "{name}");
        assert!(likelihood < 0.0 && (likelihood / cold_likelihood - 1.0).abs() < 0.001, "{name}");
        appraise(&mut rig, "Another house.", &mut run);
        let reply = rig.run(&rig.prompt(SYSTEM, KITCHEN), KITCHEN, run).unwrap();
        rig.assert_same(&reply, &reference);
    }
}
