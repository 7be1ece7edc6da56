//! Asks a host's user before a call that needs confirming, by MCP's elicitation.
//!
//! The host shows the question to a person, so its model cannot answer it. A host that cannot ask is refused.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rmcp::RoleServer;
use rmcp::model::{
    ElicitRequest, InputRequest, InputRequiredResult, InputResponses, ProtocolVersion, ServerRequest,
};
use rmcp::service::RequestContext;
use serde_json::{Value, json};

use crate::chat::Call;
use crate::router::{PATIENCE, Pending};

const KEY: &str = "confirm";
const TOO_LATE: &str = "no answer came within a minute, so the call was not made";

/// The host's side of one `call_tool`. From the revision 2026-07-28, a host answers by repeating its request.
pub struct Host<'a> {
    pub context: &'a RequestContext<RoleServer>,
    pub state: Option<String>,
    pub responses: Option<InputResponses>,
}

impl Host<'_> {
    /// `None` once the user has agreed to `call`, or else the question that the host must put first.
    pub async fn confirm(
        &self,
        call: Call,
        question: &str,
        pending: &Pending,
    ) -> Result<Option<InputRequiredResult>> {
        if let Some(ticket) = &self.state {
            let asked = pending.redeem(ticket, Instant::now());
            ensure!(asked == Some(call), "the answer is late, used or for another call, so none was made");
            let answer = self.responses.as_ref().and_then(|responses| responses.get(KEY));
            return agreed(answer.unwrap_or(&Value::Null)).map(|()| None);
        }
        ensure!(
            self.context.client_capabilities().is_some_and(|host| host.elicitation.is_some()),
            "`{}` needs its user's confirmation, and this host cannot ask for it (MCP elicitation)",
            call.name
        );
        let form = json!({"message": question, "requestedSchema": {
            "type": "object",
            "properties": {KEY: {"type": "boolean", "default": false}},
            "required": [KEY],
        }});
        let request = ElicitRequest::new(serde_json::from_value(form)?);
        let version = self.context.protocol_version();
        if version.is_some_and(|version| version.as_str() >= ProtocolVersion::V_2026_07_28.as_str()) {
            let requests = [(KEY.into(), InputRequest::Elicitation(request))].into();
            return Ok(Some(InputRequiredResult::new(
                Some(requests),
                Some(pending.issue(call, Instant::now())),
            )));
        }
        let asking = self.context.peer.send_request(ServerRequest::ElicitRequest(request));
        let answer = tokio::time::timeout(PATIENCE, asking).await.ok().context(TOO_LATE)??;
        agreed(&serde_json::to_value(answer)?).map(|()| None)
    }
}

fn agreed(answer: &Value) -> Result<()> {
    let is_yes = answer["action"] == "accept" && answer["content"][KEY] == true;
    ensure!(is_yes, "the user did not confirm the call, so it was not made");
    Ok(())
}
