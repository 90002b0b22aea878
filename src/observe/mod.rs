//! Serves monitoring, with metrics for Prometheus, spans for OpenTelemetry and alerts for people.

mod alerts;
mod metrics;
mod poster;
mod span;
mod tracer;

pub use alerts::{Alerter, Supervised};
pub use metrics::{METRICS_CONTENT_TYPE, metrics};
pub use tracer::Tracer;
