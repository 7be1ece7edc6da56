//! An engine with a disk cache of its own, and the requests that the tests put to it.

use tempfile::TempDir;

use super::*;

/// Plain attention, a sliding window, a hybrid and a recurrent model, all with random weights.
pub const TINY: [&str; 4] = ["llama", "gemma2", "lfm2", "mamba"];

pub struct Rig {
    pub name: &'static str,
    pub engine: Engine,
    pub tools: Vec<ToolDefinition>,
    pub max_tokens: usize,
    pub guessing: bool,
    pub llm: Llm,
    pub settings: EngineSettings,
    _folder: TempDir,
}

pub struct Reply {
    pub output: Output,
    pub usage: Usage,
}

impl Rig {
    pub fn new(name: &'static str, adjust: impl FnOnce(&mut EngineSettings)) -> Self {
        let llm = match name {
            "granite" => granite(),
            tiny => Llm {
                name: tiny.into(),
                path: fixture(&format!("weights/{tiny}.gguf")),
                budget: 400,
                judge: None,
                adapter: None,
            },
        };
        let folder = tempfile::tempdir().unwrap();
        let mut settings = EngineSettings {
            device: Device::Cpu,
            threads: 1,
            context_tokens: 8192,
            full_context_tokens: 8192,
            kv_type: KvType::F16,
            prefix_cache_bytes: 64 << 20,
            full_prefix_cache_bytes: 0,
            device_cache_bytes: 0,
            prefix_disk_bytes: 64 << 20,
            prefix_folder: folder.path().into(),
        };
        adjust(&mut settings);
        let properties = json!({"room": {"enum": ["kitchen", "hall"]}, "level": {"type": "integer", "minimum": 0, "maximum": 99}});
        let tools = vec![tool("set_light", "Sets the brightness of a room's light.", properties)];
        let engine = Engine::load(&llm, &settings).unwrap();
        Self { name, engine, tools, max_tokens: 128, guessing: true, llm, settings, _folder: folder }
    }

    pub fn restart(&mut self) {
        self.engine = Engine::load(&self.llm, &self.settings).unwrap();
    }

    pub fn prompt(&self, system: &str, request: &str) -> Prompt {
        let prompt =
            self.engine.prompter().prompt(&[Message::new(Role::System, system), user(request)], &self.tools);
        Prompt { persistent: true, ..prompt.unwrap() }
    }

    /// One request that must be answered with a call.
    pub fn ask(&mut self, system: &str, request: &str) -> Reply {
        self.run(&self.prompt(system, request), request, Run::default()).unwrap()
    }

    pub fn run(&mut self, prompt: &Prompt, request: &str, mut run: Run) -> Result<Reply, Error> {
        let tools =
            self.tools.iter().map(|tool| Callable { name: &tool.name, schema: &tool.parameters }).collect();
        let request = self.guessing.then_some(request);
        let calling = Some(Calling { tools, max_calls: 1, gate: Gate::Open, request, weighs_text: true });
        let sampling = &Sampling::default();
        let job = Job {
            prompt,
            calling,
            format: None,
            sampling,
            stop: &[],
            reports: false,
            max_tokens: self.max_tokens,
        };
        let output = self.engine.generate(Lane::Short, &job, &mut run, &mut |_| {});
        self.engine.end_request();
        Ok(Reply { output: output?, usage: run.usage })
    }

    /// The logits by which a margin may move when the same tokens are evaluated in other batches.
    /// A quantised model also rounds its activations, which makes more of the same noise.
    pub fn noise(&self) -> f32 {
        if self.name == "granite" { 1.0 } else { 0.02 }
    }

    #[track_caller]
    pub fn assert_same(&self, reply: &Reply, reference: &Reply) {
        assert_eq!(
            (reply.output.calls.len(), &reply.output.calls),
            (1, &reference.output.calls),
            "{}",
            self.name
        );
        let margins = (reply.margin(), reference.margin());
        assert!((margins.0 - margins.1).abs() < self.noise(), "{}: margins {margins:?}", self.name);
    }
}

impl Reply {
    pub fn margin(&self) -> f32 {
        self.output.appraisal.as_ref().unwrap().margin
    }
}
