//! A model on an OpenAI-compatible server. The menu is planned on this device, and the server picks from it.

mod body;
mod client;
mod ollama;
mod reply;
mod settings;

use std::sync::Arc;

use anyhow::Result;
use tokio::runtime::{Builder, Handle, Runtime};

use self::client::Client;
use self::reply::Reply;
pub use self::settings::Settings;
use crate::router::{Caller, Control, Hashes, Menu, Offer, Profile, Proposal, Remote, RouteError, Task};

/// Clones share one client, so that each request can have a caller of its own.
#[derive(Clone)]
pub struct Upstream {
    client: Arc<Client>,
    profile: Profile,
    /// Present where the calling thread has none.
    runtime: Option<Arc<Runtime>>,
}

impl Upstream {
    /// A larger model reads faster, and chooses well among more tools, than the local one.
    pub const DEFAULT_BUDGET_TOKENS: usize = 1500;

    /// `None` if the settings name no server. It is not contacted yet, since it may start later.
    pub fn new(settings: &Settings) -> Result<Option<Self>> {
        let Some(base) = settings.base()? else { return Ok(None) };
        let (model, device) = ("upstream".into(), "upstream".into());
        let profile = Profile {
            model,
            device,
            is_remote: true,
            has_confidence: false,
            has_fallback: false,
            is_tuned: false,
            hashes: Hashes::default(),
        };
        Ok(Some(Self { client: Client::new(base, settings)?.into(), profile, runtime: None }))
    }

    /// The same caller, for a local model's thread.
    pub(super) fn with_runtime(self) -> Result<Self> {
        let runtime =
            Builder::new_multi_thread().worker_threads(1).thread_name("fallback").enable_all().build()?;
        Ok(Self { runtime: Some(runtime.into()), ..self })
    }

    /// The configured model, or else those that the server lists.
    pub async fn models(&self) -> Result<Vec<String>, RouteError> {
        self.client.models().await
    }

    /// Blocks the thread, which without a runtime of our own must have entered one. Cancelling hangs up on the server.
    fn exchange(
        &self,
        task: &Task,
        menu: &Menu,
        must_call: bool,
        control: &mut Control,
    ) -> Result<Proposal, RouteError> {
        let named =
            task.options.model.as_deref().filter(|name| !name.is_empty() && *name != self.profile.model);
        let cancel = control.cancel.clone();
        let exchange = async {
            let model = self.client.model(named).await?;
            let mut body = body::chat(&model, task, menu, must_call);
            let call_is_text = self.client.is_ollama().await? && ollama::adapt(&mut body);
            let response = self.client.chat(&body).await?;
            let reply = match call_is_text {
                true => Reply::receive(&self.client, response, &mut Control::default()).await?.text_as_call(),
                false => Reply::receive(&self.client, response, control).await?,
            };
            let mut proposal = reply.proposal(menu);
            (proposal.record.model, proposal.record.upstream) =
                (model, Some(Remote::at(self.client.origin())));
            Ok(proposal)
        };
        let runtime = self.runtime.as_ref().map_or_else(Handle::current, |own| own.handle().clone());
        runtime.block_on(cancel.run(exchange)).unwrap_or(Err(RouteError::Cancelled))
    }
}

impl Caller for Upstream {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    fn propose(&mut self, task: &Task, offer: &Offer, control: &mut Control) -> Result<Proposal, RouteError> {
        let must_call = task.options.demands_a_call() || matches!(offer, Offer::Named(_));
        let menu = offer.menu().expect("a remote caller is always given a menu");
        self.exchange(task, menu, must_call, control)
    }

    fn write(&mut self, task: &Task, control: &mut Control) -> Result<Proposal, RouteError> {
        self.exchange(task, &Menu::default(), false, control)
    }
}
