//! Guessing, and the limits on a reply.

use super::rig::{Rig, TINY};
use super::*;

const REQUEST: &str = "Set the kitchen light to 40";

#[test]
fn guessing_gives_the_same_call_in_fewer_passes() {
    let mut rig = Rig::new("granite", |_| {});
    let guessed = rig.ask("", REQUEST);
    assert_eq!(guessed.output.calls, [(0, json!({"room": "kitchen", "level": 40}))]);
    rig.guessing = false;
    let plain = rig.ask("", REQUEST);
    rig.assert_same(&guessed, &plain);
    // Only the first request had to evaluate the prompt, and still it took fewer.
    assert!(guessed.usage.passes < plain.usage.passes, "{:?}, {:?}", guessed.usage, plain.usage);
    assert!(plain.usage.passes < plain.usage.completion_tokens / 2, "forced tokens share a pass");
}

#[test]
fn wrong_guesses_change_nothing() {
    for name in TINY {
        let mut rig = Rig::new(name, |_| {});
        for level in [3, 17, 40, 99] {
            let request = format!("Set the hall or the kitchen to {level}");
            let [guessed, plain] = [true, false].map(|guessing| {
                rig.guessing = guessing;
                rig.ask("", &request)
            });
            rig.assert_same(&guessed, &plain);
        }
    }
}

#[test]
fn a_reply_cut_off_anywhere_gives_no_call() {
    for name in ["llama", "lfm2"] {
        let mut rig = Rig::new(name, |_| {});
        let whole = rig.ask("", REQUEST);
        for max_tokens in 0..whole.usage.completion_tokens {
            rig.max_tokens = max_tokens;
            let reply = rig.ask("", REQUEST);
            assert!(reply.output.cut_off && reply.output.calls.is_empty(), "{name}: {:?}", reply.output);
            assert_eq!((reply.usage.completion_tokens, reply.output.text.as_str()), (max_tokens, ""));
        }
        rig.max_tokens = whole.usage.completion_tokens;
        assert_eq!(rig.ask("", REQUEST).output.calls, whole.output.calls);
    }
}

#[test]
fn the_context_bounds_the_prompt_and_the_reply() {
    for name in TINY {
        let prompt = Rig::new(name, |_| {}).prompt("", REQUEST);
        let tokens = prompt.token_count();
        let run = |context: usize| {
            Rig::new(name, |settings| settings.context_tokens = context).run(&prompt, REQUEST, Run::default())
        };
        let Err(Error::DoesNotFit { prompt_tokens, context_tokens }) = run(tokens - 5) else {
            panic!("{name}")
        };
        assert_eq!((prompt_tokens, context_tokens), (tokens, tokens - 5));
        let reply = run(tokens + 5).unwrap();
        assert!(reply.output.cut_off && reply.output.calls.is_empty(), "{name}");
    }
}
