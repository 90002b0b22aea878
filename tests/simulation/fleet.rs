//! Makes random configs.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use mcpwarden::config::{self, BreakerPer, Caps, Config, IdleTimeout, Rollout, Scope, Server, Start};
use mcpwarden::model::InstanceKey;

pub const MIB: u64 = 1 << 20;
pub const NORMAL_SIZE: u64 = 40 * MIB;

pub fn millis(rng: &mut Rng, range: std::ops::Range<u64>) -> Duration {
    Duration::from_millis(rng.u64(range))
}

pub fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

pub fn caps(rng: &mut Rng) -> Caps {
    Caps { servers: pick(rng, &[1, 2, 2, 3, 4, 16]), memory: rng.bool().then(|| rng.u64(150..400) * MIB) }
}

pub fn config(rng: &mut Rng, caps: Caps) -> Config {
    // Now and then there are more servers than may start at once.
    let count = if caps.servers > 8 && rng.u8(..4) == 0 { 12 } else { rng.usize(1..6) };
    let mut config = Config::default();
    (config.fleet.server_memory, config.fleet.queue_timeout) =
        (60 * MIB, pick(rng, &[0, 3, 9]) * Duration::from_secs(1));
    config.agents = crate::agents::random_limits(rng);
    for index in 0..count {
        let mut server = server(rng);
        server.pinned = index == 0 && caps.servers > 1 && server.scope == Scope::Shared && rng.bool();
        if count > 8 {
            server.start = Start::Eager;
            server.scope = Scope::Shared;
        }
        config.servers.insert(format!("s{index}").into(), Arc::new(server));
    }
    config
}

pub fn server(rng: &mut Rng) -> Server {
    let (owned, networked) = pick(rng, &[(true, false), (true, false), (true, false), (true, true), (false, true)]);
    let mut server = Server {
        start: pick(rng, &[Start::Eager, Start::Lazy]),
        scope: pick(rng, &[Scope::Shared, Scope::Shared, Scope::Shared, Scope::Workspace, Scope::Client]),
        rollout: pick(rng, &[Rollout::Replace, Rollout::Overlap]),
        memory_limit: (rng.u8(..4) == 0).then_some(150 * MIB),
        call_timeout: millis(rng, 1000..4000),
        max_call_time: millis(rng, 4000..12000),
        max_in_flight: pick(rng, &[1, 2, 256]),
        start_timeout: millis(rng, 2000..14000),
        idle_timeout: pick(rng, &[IdleTimeout::Off, IdleTimeout::After(Duration::from_secs(3))]),
        breaker: config::Breaker {
            per: pick(rng, &[BreakerPer::Server, BreakerPer::Server, BreakerPer::Tool]),
            failures: rng.u32(1..3),
            cooldown: millis(rng, 500..5000),
            half_open_calls: rng.u32(1..3),
            count_tool_errors: rng.bool(),
            ..Default::default()
        },
        ..Server::default()
    };
    server.keepalive.interval = millis(rng, 2000..12000);
    server.keepalive.timeout = millis(rng, 300..2000);
    server.keepalive.misses = rng.u32(1..3);
    server.restart.attempts = rng.u32(1..4);
    server.restart.max_backoff = millis(rng, 2000..6000);
    server.restart.stable_after = millis(rng, 0..5000);
    server.launch.command = owned.then(|| format!("program {}", rng.u8(..)));
    server.launch.url = networked.then(|| "address".into());
    server
}

/// Picks a key that suits its server's scope.
pub fn key(rng: &mut Rng, config: &Config) -> InstanceKey {
    let (name, server) = config.servers.iter().nth(rng.usize(..config.servers.len())).unwrap();
    let scope = (server.scope != Scope::Shared).then(|| pick(rng, &["x", "y", "z"]).into());
    InstanceKey { server: (&**name).into(), scope }
}
