//! What a call remembers between replies when its agent and server are of different eras.

use std::time::Duration;

use super::outbound;
use crate::relay::state::Pause;
use crate::upstream::Link;
use crate::wire::era::translate::Client;
use crate::wire::era::{Method, capabilities};
use crate::wire::object::Object;

const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct BridgeState {
    /// This counts the times that the server has answered `input_required`.
    pub rounds: u32,
    /// The server has insisted on its tasks extension, so we declare that on the agent's behalf.
    pub declares_tasks: bool,
    /// These are the `inputResponses` and the `requestState` for the next retry.
    pub responses: Option<Vec<u8>>,
    pub request_state: Option<Vec<u8>>,
    pub task: Option<AwaitedTask>,
}

/// A task that we wait for on an agent's behalf. It is cancelled if its call ends first.
pub struct AwaitedTask {
    pub link: Link,
    pub id: String,
    pub has_ended: bool,
    pub _pause: Pause,
}

impl Drop for AwaitedTask {
    fn drop(&mut self) {
        if !self.has_ended
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            log::debug!("a task is cancelled, since the call that waited for it has ended");
            let capabilities = capabilities::with_tasks_extension(b"{}");
            let client = Client { capabilities: &capabilities, ..Client::OURSELVES };
            let replies = outbound::send_about_task(&self.link, Method::CancelTask, &self.id, Object::new(), client);
            runtime.spawn(tokio::time::timeout(CANCEL_TIMEOUT, replies.reply()));
        }
    }
}
