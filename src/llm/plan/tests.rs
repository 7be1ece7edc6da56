use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::machine::board::Memory;
use crate::machine::budget::Source;

const MB: u64 = 1_000_000;

/// Qwen3-4B: 36 layers of 8 key-value heads, 128 wide.
const QWEN: Shape = Shape {
    weight_bytes: 2_810 * MB,
    vocabulary: 151_936,
    trained_tokens: 262_144,
    kv_values: 36 * 8 * 256,
    heads: 32,
    activations: 3 * 9728 + 8 * 2560,
    recurrent_bytes: 0,
    is_tuned: false,
};

fn wishes() -> Wishes {
    Wishes {
        device: Device::Cuda { index: 0, name: "Orin".into() },
        threads: 6,
        context_tokens: None,
        kv_type: None,
        prefix_cache_bytes: None,
        prefix_disk_bytes: 0,
        embedder_bytes: 90 * MB,
        full_list_first: false,
    }
}

fn plan(wishes: &Wishes, bytes: u64) -> Result<Plan, Refusal> {
    Plan::new("Qwen3-4B", &QWEN, wishes, Budget::new(&Memory::default(), 0, Some(bytes), 0))
}

#[test]
fn the_shape_of_the_default_model_matches_its_published_configuration() {
    let llm = models::llm(None, false).unwrap();
    let shape = Shape::read(&llm.path).unwrap();
    // 28 layers of 4 key-value heads, 64 wide, with keys and values of two bytes.
    assert_eq!(shape.kv_bytes(1, KvType::F16), 28 * 4 * 64 * 2 * 2);
    assert_eq!((shape.vocabulary, shape.heads, shape.trained_tokens), (100_352, 16, 32_768));
    assert!(shape.weight_bytes > llm.path.metadata().unwrap().len(), "its embeddings are tied");
}

#[test]
fn a_model_file_that_is_cut_short_is_named() {
    let whole = std::fs::File::open(models::llm(None, false).unwrap().path).unwrap();
    for bytes in [100, 20 * MB] {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        std::io::Seek::rewind(&mut &whole).unwrap();
        std::io::copy(&mut std::io::Read::take(&whole, bytes), &mut file).unwrap();
        let error = format!("{:#}", Shape::read(file.path()).unwrap_err());
        assert!(error.contains(file.path().to_str().unwrap()), "{error}");
    }
}

#[test]
fn plenty_of_memory_gives_the_ceilings_and_no_more() {
    let plan = plan(&wishes(), 120_000 * MB).unwrap();
    let settings = plan.engine_settings();
    assert_eq!((settings.context_tokens, settings.full_context_tokens), (8192, 32_768));
    assert_eq!((settings.prefix_cache_bytes, settings.full_prefix_cache_bytes), (336 << 20, 336 << 20));
    assert_eq!((settings.kv_type, plan.reduced), (KvType::F16, false));
}

#[test]
fn two_models_share_one_budget_and_the_larger_shrinks_first() {
    let small = Shape { weight_bytes: 300 * MB, kv_values: 28 * 4 * 128, is_tuned: true, ..QWEN };
    let shared = |bytes| {
        let budget = Budget::new(&Memory::default(), 0, Some(bytes), 0);
        Plan::new("small", &small, &wishes(), budget).unwrap().shared(&small, "Qwen3-4B", &QWEN)
    };
    for (bytes, own_tokens, its_tokens) in [(60_000 * MB, 8192, 8192), (6_000 * MB, 8192, 4096)] {
        let (plan, larger) = shared(bytes).unwrap();
        assert_eq!((plan.requests.context_tokens, larger.context_tokens), (own_tokens, its_tokens));
        assert_eq!((plan.engine_settings().device_cache_bytes, larger.device_cache_bytes), (336 << 20, 0));
        let parts = [plan.weight_bytes, plan.program_bytes, plan.fallback_bytes];
        assert_eq!(
            parts.iter().sum::<u64>() + plan.requests.bytes() + plan.full_list.bytes(),
            plan.total_bytes
        );
        assert!(plan.total_bytes <= bytes && plan.fallback_bytes > QWEN.weight_bytes);
    }
    let refusal = shared(3_000 * MB).unwrap_err().to_string();
    assert!(
        refusal.starts_with("the cascade with Qwen3-4B needs at least") && refusal.contains("--fallback")
    );
}

#[test]
fn the_full_strategy_takes_room_from_other_requests_only_when_it_is_short() {
    let full = Wishes { full_list_first: true, ..wishes() };
    assert!(!plan(&full, 120_000 * MB).unwrap().reduced);
    let tokens = |wishes: &Wishes| plan(wishes, 5_400 * MB).unwrap().full_list.context_tokens;
    assert!(tokens(&wishes()) < 1024 && tokens(&full) > 8192);
}

#[test]
fn a_refusal_names_settings_or_a_model_that_would_fit() {
    let long = Wishes { context_tokens: Some(65_536), ..wishes() };
    let cure = plan(&long, 4_800 * MB).unwrap_err().cure;
    assert!(cure.starts_with("`--ctx 4096 --kv-type f16 --prefix-cache 128MiB` would fit"), "{cure}");
    let cure = plan(&wishes(), 1_500 * MB).unwrap_err().cure;
    assert!(cure.contains("`--model granite-4.0-350m`") && !cure.contains("1.7B"), "{cure}");
    assert!(plan(&wishes(), 0).unwrap_err().cure.starts_with("no built-in model"));
}

#[test]
fn the_budget_is_the_tightest_limit_with_our_own_memory_added_back() {
    let free = Memory { available_bytes: 5000, ..Memory::default() };
    let capped = Memory { cgroup_limit: Some(1000), cgroup_remaining: Some(700), ..free };
    let budget = |memory, setting, reserve| {
        let budget = Budget::new(memory, 100, setting, reserve);
        (budget.bytes, budget.source)
    };
    assert_eq!(budget(&free, None, 2000), (3100, Source::Available));
    assert_eq!(budget(&free, None, 9000), (0, Source::Available));
    assert_eq!(budget(&free, Some(6000), 0), (6000, Source::Setting));
    assert_eq!(budget(&capped, None, 2000), (800, Source::Cgroup));
    assert_eq!(budget(&capped, Some(6000), 0), (800, Source::Cgroup));
    assert_eq!(budget(&capped, Some(500), 0), (500, Source::Setting));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_plan_keeps_its_budget_and_the_wishes_and_more_memory_never_hurts_requests(
        bytes in 3_000 * MB..12_000 * MB,
        extra in 0..2_000 * MB,
        context_tokens in prop::option::of(prop_oneof![1..20_000_usize, Just(usize::MAX)]),
        kv_type in prop::option::of(prop_oneof![Just(KvType::F16), Just(KvType::Q8)]),
        prefix_cache_bytes in prop::option::of(prop_oneof![0..1_000 * MB, Just(u64::MAX)]),
    ) {
        let wishes = Wishes { context_tokens, kv_type, prefix_cache_bytes, ..wishes() };
        if let Ok(tight) = plan(&wishes, bytes) {
            let parts = tight.weight_bytes + tight.program_bytes + tight.requests.bytes() + tight.full_list.bytes();
            prop_assert!(tight.total_bytes == parts && parts <= bytes);
            prop_assert!(context_tokens.is_none_or(|tokens| tokens == tight.requests.context_tokens));
            prop_assert!(kv_type.is_none_or(|kv_type| kv_type == tight.kv_type));
            prop_assert!(prefix_cache_bytes.is_none_or(|cache| cache == tight.requests.prefix_cache_bytes));
            let roomy = plan(&wishes, bytes + extra).unwrap().requests;
            prop_assert!(roomy.context_tokens >= tight.requests.context_tokens);
            prop_assert!(roomy.prefix_cache_bytes >= tight.requests.prefix_cache_bytes);
        }
    }
}
