//! Reads a response in slices, with other calls between them, and no faster than the budget for messages allows.

use bytes::Bytes;
use reqwest::Response;

use super::errors;
use crate::upstream::{LinkError, room};
use crate::wire::{FrameCollector, LARGE_BYTES};

pub struct Slices {
    response: Response,
    unread: Bytes,
}

impl Slices {
    pub fn new(response: Response) -> Self {
        Self { response, unread: Bytes::new() }
    }

    /// Gives the next slice for `message`, or `None` at the end of the body.
    pub async fn next(&mut self, message: &mut FrameCollector) -> Result<Option<Bytes>, LinkError> {
        if self.unread.is_empty() {
            let chunk = self.response.chunk().await;
            match chunk.map_err(|error| errors::from_transport(&self.response.url().origin(), &error))? {
                Some(chunk) => self.unread = chunk,
                None => return Ok(None),
            }
        }
        before_slice(message).await;
        Ok(Some(self.unread.split_to(self.unread.len().min(LARGE_BYTES))))
    }
}

/// Holds a large message back until others have had their turn, and it has found room or has been given up.
pub async fn before_slice(message: &mut FrameCollector) {
    if message.held().len() >= LARGE_BYTES {
        tokio::task::yield_now().await;
        if !room::wait_for(|| message.has_room()).await {
            message.give_up();
        }
    }
}
