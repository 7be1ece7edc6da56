//! Parts that are kept on the device. These run on the GPU in a CUDA build, and otherwise the same calls of
//! llama.cpp run on the CPU.

use super::super::llama::context::{Context, Part};
use super::super::llama::model::Model;
use super::rig::Rig;
use super::*;
use crate::base::digest::Digest;

#[test]
fn a_part_on_the_device_needs_no_state_from_the_host_until_it_makes_way() {
    for kv_type in [KvType::F16, KvType::Q8] {
        let device = Device::select(DeviceChoice::Auto).unwrap();
        let mut rig = Rig::new("granite", |settings| (settings.device, settings.kv_type) = (device, kv_type));
        let model = Model::load(&rig.llm, &rig.settings.device).unwrap();
        let mut plain = Context::new(&model, &rig.settings, 256).unwrap();
        let logits = |context: &mut Context, part: &Part, state: &[u8]| {
            context.keep_parts(&[]);
            context.add_part(part, state).ok()?;
            context.evaluate(&[13], &[], &mut Run::default()).unwrap();
            Some(context.logits_after(&[13]).unwrap().all().to_vec())
        };
        let [a, b, c] = [1000..1006, 2000..2005, 3000..3006].map(|tokens| {
            let tokens = Vec::from_iter(tokens);
            let part = Part { key: Digest::of([tokens[0].to_string()]), positions: 0..tokens.len() };
            plain.keep_parts(&[]);
            plain.extend(&tokens, &mut Run::default()).unwrap();
            let state = plain.save(0..tokens.len()).unwrap();
            (logits(&mut plain, &part, &state), part, state)
        });
        rig.settings.device_cache_bytes = a.2.len() + b.2.len();
        let mut shelved = Context::new(&model, &rig.settings, 256).unwrap();
        let mut gives = |(expected, part, state): &(Option<Vec<f32>>, Part, Vec<u8>), from_host: bool| {
            let found = logits(&mut shelved, part, if from_host { state } else { &[] });
            assert!(found.is_none() || found == *expected, "{kv_type:?}: {part:?}");
            found.is_some()
        };
        assert!(a.0 != c.0 && gives(&a, true) && gives(&b, true));
        let is_kept = kv_type == KvType::F16;
        assert_eq!([gives(&a, false), gives(&b, false), gives(&c, false)], [is_kept, is_kept, false]);
        assert!(gives(&c, true));
        assert_eq!([gives(&a, false), gives(&b, false), gives(&c, false)], [false, is_kept, is_kept]);
    }
}
