//! Background work that ends with its owner.

/// Dropping a job aborts its work.
pub struct Job(tokio::task::AbortHandle);

impl Job {
    pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work).abort_handle())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.0.abort();
    }
}
