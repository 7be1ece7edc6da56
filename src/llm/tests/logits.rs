//! Logits on demand, against those of llama.cpp's own pass.

use llguidance::toktrie::SimpleVob;

use super::super::llama::context::{Context, Guess};
use super::super::llama::model::Model;
use super::rig::Rig;
use super::*;

#[test]
fn logits_on_demand_are_llama_cpp_s() {
    for name in ["granite", "llama", "lfm2", "mamba"] {
        let rig = Rig::new(name, |_| {});
        let prompt = rig.prompt("", "Set the kitchen light to 40").tokens;
        let model = Model::load(&rig.llm, &Device::Cpu).unwrap();
        let context = || Context::new(&model, &rig.settings, 1024).unwrap();
        let (mut ours, mut theirs) = (context(), context());
        assert!(theirs.take_projection().is_some(), "{name}");
        let mut excesses = Vec::new();
        for end in prompt.len() - 12..prompt.len() {
            let (before, next) = (&prompt[..end], prompt[end]);
            ours.evaluate(before, &[], &mut Run::default()).unwrap();
            theirs.evaluate(before, &[], &mut Run::default()).unwrap();
            let [ours, theirs] = [&ours, &theirs].map(|context| context.logits_after(before).unwrap());
            // A GPU's pass gives every logit, and its odds must still be the CPU's.
            let odds = [&ours, &theirs].map(|logits| logits.odds(next, None).chosen);
            assert!((odds[0] - odds[1]).abs() < 0.05, "{name}: {odds:?}");
            let mut allowed = SimpleVob::alloc(theirs.all().len());
            (end % 97..allowed.len()).step_by(97).for_each(|token| allowed.allow_token(token as Token));
            assert_eq!(ours.best(&allowed).unwrap().0, theirs.best(&allowed).unwrap().0, "{name}");
            excesses.push(ours.odds(next, None).chosen - theirs.odds(next, None).chosen);
            assert!(ours.all().iter().zip(theirs.all()).all(|(a, b)| (a - b).abs() < 0.05), "{name}");
        }
        excesses.sort_by(f32::total_cmp);
        // Random weights favour no token, so only a trained model keeps its mass in the common ones.
        assert!(excesses[0] > -0.05 && (name != "granite" || excesses[6] < 0.2), "{name}: {excesses:?}");
    }
}

#[test]
fn logits_that_stay_on_the_device_are_llama_cpp_s() {
    for name in ["granite", "llama", "lfm2"] {
        let rig = Rig::new(name, |_| {});
        let prompt = rig.prompt("", "Set the kitchen light to 40").tokens;
        let model = Model::load(&rig.llm, &Device::Cpu).unwrap();
        let context = |gpu| Context::with_logits_as_on(gpu, &model, &rig.settings, 1024).unwrap();
        let (mut ours, mut theirs) = (context(true), context(false));
        theirs.take_projection();
        // Several rows in one pass, with positions between them that have none, and then a second pass.
        for end in [prompt.len() - 8, prompt.len() - 4] {
            let guess = |at: usize| Guess { token: prompt[at], open: at % 2 == end % 2 };
            let guesses: Vec<_> = (end..end + 3).map(guess).collect();
            for context in [&mut ours, &mut theirs] {
                context.evaluate(&prompt[..end], &guesses, &mut Run::default()).unwrap();
            }
            for length in [end, end + 1, end + 3] {
                let [ours, theirs] = [&ours, &theirs].map(|one| one.logits_after(&prompt[..length]).unwrap());
                let [a, b] = [&ours, &theirs]
                    .map(|logits| (logits.log_odds(prompt[0], 7), logits.odds(prompt[length], None).chosen));
                assert_eq!(a, b, "{name}");
                assert_eq!(ours.all(), theirs.all(), "{name}");
            }
        }
    }
}
