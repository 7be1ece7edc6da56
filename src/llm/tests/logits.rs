//! Logits on demand, against those of llama.cpp's own pass.

use llguidance::toktrie::SimpleVob;

use super::super::llama::context::Context;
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
