//! Renders `/metrics`. A label is a server's name from the config or a word of our own, never a tool, an agent or a
//! workspace.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::model::{Outcome, Reason, ServerName};
use crate::snapshot::{BreakerState, EvictionReason, Fleet, Row, Snapshot, State, SymptomKind};
use crate::stats::{COUNTED_EVENTS, DURATION_BOUNDS, ServerTotals, Totals};

pub const METRICS_CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// A gauge is a name, a help text, and a function that reads its value if it has one.
type Gauge<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

const FLEET_GAUGES: &[Gauge<Fleet>] = &[
    ("fleet_running", "Process trees that are running.", |fleet| Some(fleet.running as f64)),
    ("fleet_max_servers", "The cap on process trees.", |fleet| Some(fleet.max_servers as f64)),
    ("fleet_memory_bytes", "Measured memory of all process trees.", |fleet| Some(fleet.memory_bytes as f64)),
    ("fleet_max_memory_bytes", "The fleet's memory budget.", |fleet| Some(fleet.max_memory_bytes? as f64)),
    ("fleet_queued", "Instances that wait for room in the fleet.", |fleet| Some(fleet.queue.len() as f64)),
];

/// Each of these gauges covers all the instances of one server.
const SERVER_GAUGES: &[Gauge<[Arc<Row>]>] = &[
    ("breaker_state", "The worst breaker: 0 closed, 1 half-open, 2 open, 3 held.", |rows| {
        rows.iter().map(|row| breaker_number(row.breaker.state)).reduce(f64::max)
    }),
    ("open_tool_breakers", "Breakers of single tools that are open or half-open.", |rows| {
        let breakers = rows.iter().flat_map(|row| &row.tool_breakers);
        Some(breakers.filter(|(_, breaker)| breaker.state != BreakerState::Held).count() as f64)
    }),
    ("at_risk", "1 if an instance has the symptom errors.", |rows| {
        Some(rows.iter().any(|row| row.has_symptom(SymptomKind::Errors)).into())
    }),
    ("calls_in_flight", "Calls that a server is working on.", |rows| {
        Some(rows.iter().map(|row| row.in_flight).sum::<usize>() as f64)
    }),
    ("server_memory_bytes", "Measured memory of a server's process trees.", |rows| {
        rows.iter().filter_map(|row| Some(row.memory_bytes? as f64)).reduce(|sum, bytes| sum + bytes)
    }),
    ("keepalive_rtt_seconds", "The slowest of the instances' latest probes.", |rows| {
        rows.iter().filter_map(|row| Some(row.keepalive.last_rtt?.as_secs_f64())).reduce(f64::max)
    }),
];

fn breaker_number(state: BreakerState) -> f64 {
    match state {
        BreakerState::Closed => 0.0,
        BreakerState::HalfOpen => 1.0,
        BreakerState::Open => 2.0,
        BreakerState::Held => 3.0,
        BreakerState::Unknown => f64::NAN,
    }
}

pub fn metrics(snapshot: &Snapshot, totals: &Totals) -> String {
    let mut servers = BTreeMap::<ServerName, Server>::new();
    for row in &snapshot.servers {
        let totals = || totals.servers.get(&row.key.server).cloned().unwrap_or_default();
        servers
            .entry(row.key.server.clone())
            .or_insert_with(|| Server { rows: Vec::new(), totals: totals() })
            .rows
            .push(row.clone());
    }
    let (incomplete, evictions) = (totals.incomplete.clone(), totals.evictions.clone());
    let mut registry = Registry::with_prefix("mcpwarden");
    registry.register_collector(Box::new(Scrape { snapshot: snapshot.clone(), servers, incomplete, evictions }));
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = prometheus_text::encode(&mut text, &registry);
    text
}

#[derive(Debug)]
struct Scrape {
    snapshot: Snapshot,
    servers: BTreeMap<ServerName, Server>,
    incomplete: BTreeMap<Reason, u64>,
    evictions: BTreeMap<EvictionReason, u64>,
}

#[derive(Debug)]
struct Server {
    rows: Vec<Arc<Row>>,
    totals: ServerTotals,
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        self.supervisor(&mut encoder)?;
        self.gauges(&mut encoder)?;
        self.states(&mut encoder)?;
        self.symptoms(&mut encoder)?;
        self.counters(&mut encoder)?;
        self.cpu(&mut encoder)?;
        self.durations(&mut encoder)
    }
}

impl Scrape {
    fn supervisor(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let Snapshot { supervisor, now, .. } = &self.snapshot;
        let mut build = encoder.encode_descriptor("build_info", "The running release.", None, MetricType::Gauge)?;
        build.encode_family(&[("version", supervisor.version.as_str())])?.encode_gauge(&1)?;
        let help = "Time since the supervisor started. An upgrade does not reset it.";
        encoder
            .encode_descriptor("uptime_seconds", help, None, MetricType::Gauge)?
            .encode_gauge(&(*now - supervisor.started).as_secs())
    }

    fn gauges(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        for (name, help, read) in FLEET_GAUGES {
            if let Some(value) = read(&self.snapshot.fleet) {
                encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)?;
            }
        }
        for (name, help, read) in SERVER_GAUGES {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (server, value) in self.servers.iter().filter_map(|(name, server)| Some((name, read(&server.rows)?))) {
                family.encode_family(&[("server", server.as_str())])?.encode_gauge(&value)?;
            }
        }
        Ok(())
    }

    fn states(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let mut family = encoder.encode_descriptor(
            "instances",
            "A server's instances in each state that has any.",
            None,
            MetricType::Gauge,
        )?;
        for (name, server) in &self.servers {
            let counts =
                State::ALL.iter().map(|state| (state, server.rows.iter().filter(|row| row.state == *state).count()));
            for (state, count) in counts.filter(|(_, count)| *count > 0) {
                family.encode_family(&[("server", name.as_str()), ("state", state.as_str())])?.encode_gauge(&count)?;
            }
        }
        Ok(())
    }

    fn symptoms(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let help = "1 for each kind of symptom that an instance of a server has.";
        let mut family = encoder.encode_descriptor("symptom", help, None, MetricType::Gauge)?;
        for (name, server) in &self.servers {
            for kind in SymptomKind::ALL.iter().filter(|kind| server.rows.iter().any(|row| row.has_symptom(**kind))) {
                family.encode_family(&[("server", name.as_str()), ("kind", kind.as_str())])?.encode_gauge(&1)?;
            }
        }
        Ok(())
    }

    /// Every series is there from the start, at zero, since `increase` cannot see the step that creates one.
    fn counters(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let mut family = encoder.encode_descriptor("calls", "Calls that have ended.", None, MetricType::Counter)?;
        for (name, server) in &self.servers {
            for outcome in Outcome::ALL {
                count(
                    &mut family,
                    &[("server", name.as_str()), ("outcome", outcome.as_str())],
                    server.totals.calls.get(outcome),
                )?;
            }
        }
        let mut family =
            encoder.encode_descriptor("events", "Events in a server's life.", None, MetricType::Counter)?;
        for (name, server) in &self.servers {
            for kind in COUNTED_EVENTS {
                count(
                    &mut family,
                    &[("server", name.as_str()), ("kind", kind.as_str())],
                    server.totals.events.get(kind),
                )?;
            }
        }
        let mut family = encoder.encode_descriptor(
            "incomplete_calls",
            "Calls that were refused, failed or were cancelled.",
            None,
            MetricType::Counter,
        )?;
        for reason in Reason::ALL {
            count(&mut family, &[("reason", reason.as_str())], self.incomplete.get(reason))?;
        }
        let mut family =
            encoder.encode_descriptor("evictions", "Servers that were evicted.", None, MetricType::Counter)?;
        EvictionReason::ALL
            .iter()
            .try_for_each(|reason| count(&mut family, &[("reason", reason.as_str())], self.evictions.get(reason)))
    }

    /// A server that we only connect to has no series, since its CPU is not known to be zero.
    fn cpu(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let help = "CPU time of a server's process trees.";
        let mut family = encoder.encode_descriptor("server_cpu_seconds", help, None, MetricType::Counter)?;
        for (name, server) in self.servers.iter().filter(|(_, server)| server.rows.iter().any(|row| row.owned)) {
            let seconds = server.totals.cpu.as_secs_f64();
            family.encode_family(&[("server", name.as_str())])?.encode_counter::<NoLabelSet, _, f64>(&seconds, None)?;
        }
        Ok(())
    }

    fn durations(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let help = "How long calls took, apart from refused and cancelled ones.";
        let mut family = encoder.encode_descriptor("call_duration_seconds", help, None, MetricType::Histogram)?;
        for (name, Server { totals, .. }) in &self.servers {
            let buckets: Vec<_> = DURATION_BOUNDS.into_iter().zip(totals.durations).collect();
            let (sum, calls) = (totals.time_spent.as_secs_f64(), totals.durations.iter().sum());
            family
                .encode_family(&[("server", name.as_str())])?
                .encode_histogram::<NoLabelSet>(sum, calls, &buckets, None)?;
        }
        Ok(())
    }
}

fn count(family: &mut MetricEncoder, labels: &[(&str, &str)], value: Option<&u64>) -> fmt::Result {
    family.encode_family(&labels)?.encode_counter::<NoLabelSet, _, u64>(value.unwrap_or(&0), None)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::model::{CallEnd, CallRecord};
    use crate::model::{InstanceKey, Moment};
    use crate::snapshot::{Event, EventKind};
    use crate::stats::Stats;

    fn row(server: &str, scope: Option<&str>, breaker: BreakerState) -> Arc<Row> {
        let key = InstanceKey { server: server.into(), scope: scope.map(Into::into) };
        let mut row = Row { key, state: State::Ready, memory_bytes: Some(10), ..Row::default() };
        row.breaker.state = breaker;
        Arc::new(row)
    }

    #[test]
    fn instances_are_summed_under_their_server_and_no_scope_tool_or_agent_is_a_label() {
        let servers = vec![
            row("fs", Some("/private/a"), BreakerState::Open),
            row("fs", Some("/private/b"), BreakerState::Closed),
        ];
        let mut stats = Stats::default();
        for (row, outcome, reason, seconds) in
            [(&servers[0], Outcome::Failed, Some(Reason::Timeout), 100), (&servers[1], Outcome::Ok, None, 1)]
        {
            let call = CallRecord {
                took: Duration::from_secs(seconds),
                end: CallEnd { outcome, reason, ..CallEnd::OK },
                ..CallRecord::example(&row.key, "private-tool", "private-agent", Moment::ZERO)
            };
            stats.record(&call, Some(&row.key));
            stats.note(&Event::about(&row.key, EventKind::Evicted, "").because(Some("idle".into())));
        }
        let text = metrics(&Snapshot { servers, ..Snapshot::default() }, &stats.totals());
        for line in [
            r#"mcpwarden_breaker_state{server="fs"} 2.0"#,
            r#"mcpwarden_server_memory_bytes{server="fs"} 20.0"#,
            r#"mcpwarden_instances{server="fs",state="ready"} 2"#,
            r#"mcpwarden_calls_total{server="fs",outcome="failed"} 1"#,
            r#"mcpwarden_calls_total{server="fs",outcome="refused"} 0"#,
            r#"mcpwarden_incomplete_calls_total{reason="timeout"} 1"#,
            r#"mcpwarden_evictions_total{reason="idle"} 2"#,
            r#"mcpwarden_call_duration_seconds_bucket{server="fs",le="0.5"} 0"#,
            r#"mcpwarden_call_duration_seconds_bucket{server="fs",le="1"} 1"#,
            r#"mcpwarden_call_duration_seconds_bucket{server="fs",le="+Inf"} 2"#,
        ] {
            assert!(text.lines().any(|written| written == line), "{line} is not in\n{text}");
        }
        assert!(!text.contains("private"), "{text}");
    }

    #[test]
    fn a_name_cannot_break_out_of_its_label() {
        let snapshot = Snapshot { servers: vec![row(r#"a"} 1\"#, None, BreakerState::Closed)], ..Snapshot::default() };
        assert!(metrics(&snapshot, &Totals::default()).contains(r#"mcpwarden_at_risk{server="a\"} 1\\"} 0"#));
    }
}
