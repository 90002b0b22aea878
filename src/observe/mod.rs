//! Serves monitoring, with metrics for Prometheus, spans for OpenTelemetry and alerts for people.

mod alert;
mod alerter;
mod limiter;
mod metrics;
mod poster;
mod span;
mod tracer;

pub use alerter::Alerter;
pub use metrics::{METRICS_CONTENT_TYPE, metrics};
pub use tracer::Tracer;
