//! Measures what the supervisor's housekeeping costs. Run it with `cargo bench --bench fleet`.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::unreachable)]

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mcpwarden::model::{CallRecord, InstanceKey, Moment};
use mcpwarden::process::{Processes, Spec};
use mcpwarden::snapshot::{Event, EventKind};
use mcpwarden::stats::Stats;
use mcpwarden::store::Store;
use rustix::time::{ClockId, clock_gettime};

const TREES: usize = 100;
/// This is more than a minute, so that the periodic reads of PSS are included.
const SECONDS: u32 = 75;
const STORED_EVENTS: u64 = 100_000;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    count_calls();
    open_history().await?;
    measure_trees().await
}

fn count_calls() {
    const CALLS: u32 = 2_000_000;
    let instances: Vec<_> = (0..100).map(|number| InstanceKey::shared(format!("server{number}"))).collect();
    let mut stats = Stats::default();
    let mut record = CallRecord::example(&instances[0], "query", "agent", Moment::ZERO);
    let began = Instant::now();
    for (call, instance) in (0..CALLS).zip(instances.iter().cycle()) {
        record.took = Duration::from_micros(100 + u64::from(call % 997));
        record.ended = Moment::ZERO + Duration::from_micros(20) * call;
        stats.record(black_box(&record), Some(instance));
    }
    println!("counting a call, over {} servers: {:?}", instances.len(), began.elapsed() / CALLS);
}

async fn open_history() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("history.db");
    let (store, _) = Store::open(&path);
    let event = Event::about(&InstanceKey::shared("db"), EventKind::Evicted, "idle for 10m; freed 72.0 MiB");
    for seq in 1..=STORED_EVENTS {
        store.record(Arc::new(Event { seq, at: chrono::Utc::now(), ..event.clone() }));
        if seq % 1000 == 0 {
            store.flush().await.map_err(anyhow::Error::msg)?;
        }
    }
    let began = Instant::now();
    let (_, loaded) = Store::open(&path);
    anyhow::ensure!(loaded.next_seq == STORED_EVENTS + 1, "events were lost");
    println!("opening a history of {STORED_EVENTS} events: {:.1?}", began.elapsed());
    Ok(())
}

/// Each tree has three processes, as a server that `npx` starts does.
async fn measure_trees() -> anyhow::Result<()> {
    let processes = Processes::without_watchdog()?;
    let spec = Spec { program: "/bin/sh".into(), args: vec!["-c".into(), "cat | cat".into()], ..Spec::default() };
    let _trees = futures_util::future::try_join_all((0..TREES).map(|_| processes.spawn(&spec))).await?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    let began = cpu_time()?;
    for _ in 0..SECONDS {
        anyhow::ensure!(processes.measure().len() == TREES, "a tree was missed");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    let share = (cpu_time()? - began).as_secs_f64() / f64::from(SECONDS);
    println!("measuring {TREES} trees once a second: {:.2}% of a core", share * 100.0);
    processes.shutdown().await;
    Ok(())
}

fn cpu_time() -> anyhow::Result<Duration> {
    Ok(Duration::try_from(clock_gettime(ClockId::ProcessCPUTime))?)
}
