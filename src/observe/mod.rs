//! Serves monitoring, with metrics for Prometheus and alerts for people.

mod alert;
mod alerter;
mod limiter;
mod metrics;
mod webhook;

pub use alerter::Alerter;
pub use metrics::{METRICS_CONTENT_TYPE, metrics};
