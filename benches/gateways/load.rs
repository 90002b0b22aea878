//! The measurements. Each is a closed loop: a client sends its next call when it has checked the last reply.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::try_join_all;
use futures_util::stream::{FuturesUnordered, TryStreamExt};

use crate::client::{Client, Work};
use crate::rig::{Rig, block_on};

const FEWEST_CALLS: usize = 3;
const MIB: f64 = (1 << 20) as f64;

pub fn median_latency(rig: &Rig, work: Work, span: Duration) -> Result<f64> {
    block_on(async { Ok(percentile(repeat(&mut warm(rig, 0, work).await?, work, span).await?, 0.5)) })
}

pub fn cpu_per_call(rig: &Rig, work: Work, in_flight: usize, span: Duration) -> Result<f64> {
    block_on(async {
        let mut clients = try_join_all((0..in_flight).map(|_| warm(rig, 0, work))).await?;
        let own = rig.own_processes()?;
        let before = own.cpu()?;
        let loops: FuturesUnordered<_> = clients.iter_mut().map(|client| repeat(client, work, span)).collect();
        let calls = loops.try_concat().await?.len();
        Ok((own.cpu()? - before).as_secs_f64() * 1e6 / calls as f64)
    })
}

/// The neighbour has a thread of its own, so that reading its replies delays no small call on our side.
pub fn latency_beside(rig: &Rig, neighbours: Work, span: Duration) -> Result<f64> {
    let done = AtomicBool::new(false);
    let neighbour = || {
        block_on(async {
            let mut client = Client::open(rig, 1).await?;
            while !done.load(Ordering::Relaxed) {
                client.call(neighbours).await?;
            }
            Ok(())
        })
    };
    std::thread::scope(|scope| {
        let neighbour = scope.spawn(neighbour);
        let latencies = block_on(async { repeat(&mut warm(rig, 0, Work::Small).await?, Work::Small, span * 2).await });
        done.store(true, Ordering::Relaxed);
        neighbour.join().expect("the neighbour panicked")?;
        Ok(percentile(latencies?, 0.99))
    })
}

pub fn idle_memory(rig: &Rig, span: Duration) -> Result<f64> {
    block_on(warm(rig, 0, Work::Small))?;
    std::thread::sleep(span);
    Ok(rig.own_processes()?.pss()? as f64 / MIB)
}

/// Before the work, and after.
pub fn peak_memory(rig: &Rig, work: Work) -> Result<(f64, f64)> {
    block_on(async {
        let (mut client, own) = (warm(rig, 0, Work::Small).await?, rig.own_processes()?);
        let before = own.peak_rss()?;
        repeat(&mut client, work, Duration::ZERO).await?;
        Ok((before as f64 / MIB, own.peak_rss()? as f64 / MIB))
    })
}

async fn warm(rig: &Rig, server: usize, work: Work) -> Result<Client> {
    let mut client = Client::open(rig, server).await?;
    client.call(work).await?;
    Ok(client)
}

async fn repeat(client: &mut Client, work: Work, span: Duration) -> Result<Vec<Duration>> {
    let (began, mut latencies) = (Instant::now(), Vec::new());
    while latencies.len() < FEWEST_CALLS || began.elapsed() < span {
        latencies.push(client.call(work).await?);
    }
    Ok(latencies)
}

/// In microseconds.
fn percentile(mut latencies: Vec<Duration>, share: f64) -> f64 {
    latencies.sort();
    latencies[(latencies.len() as f64 * share) as usize].as_secs_f64() * 1e6
}
