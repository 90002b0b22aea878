//! One run makes random moves, then waits for everything to recover, and then shuts down.

use std::sync::Arc;
use std::time::Duration;

use mcpwarden::config::Scope;
use mcpwarden::model::{InstanceKey, ServerName, Text};
use mcpwarden::policy::{CallId, CallKind, Completion, InstanceErrorKind, Purpose, Removal, Report, Room};
use mcpwarden::snapshot::{BreakerState, Hold};

use crate::agents;
use crate::auditor::Stage;
use crate::fleet::{self, millis, pick};
use crate::world::{Misbehaviour, World};

const RANDOM_MOVES: usize = 60;
const FRESH: Purpose = Purpose::Call(CallKind::Fresh);

type Move = fn(&mut World, InstanceKey);

/// Each move has a weight, which says how often it is chosen.
const MOVES: &[(u32, &str, Move)] = &[
    (20, "call", call),
    (5, "burst", |world, key| (0..4).for_each(|_| world.call(&key, FRESH, "a"))),
    (2, "flood", agents::flood),
    (2, "hold or limit an agent", agents::operate),
    (2, "check the plan", |world, _| check_plan(world)),
    (3, "hang up", hang_up),
    (2, "activity", report_activity),
    (2, "lease", lease),
    (5, "fault", fault),
    (2, "crash or drop", crash_or_drop),
    (2, "measure", |world, _| world.measure_soon()),
    (1, "clock jump", |world, _| world.now = world.now + millis(&mut world.rng, 100..20_000)),
    (4, "operate", operate),
    (1, "agent leaves", agent_leaves),
    (1, "reload", reload),
    (3, "roll out", roll_out),
    (1, "upgrade", upgrade),
    (1, "check rows", |world, _| check_rows(world)),
];

pub fn run(seed: u64, trace: bool) {
    let mut world = World::new(seed, trace);
    world.note(&(&world.caps, &world.config));
    let total: u32 = MOVES.iter().map(|(weight, ..)| weight).sum();
    for _ in 0..RANDOM_MOVES {
        let mut roll = world.rng.u32(..total);
        let chosen = MOVES.iter().find(|(weight, ..)| roll.checked_sub(*weight).map(|rest| roll = rest).is_none());
        let (_, name, make) = chosen.unwrap();
        let key = fleet::key(&mut world.rng, &world.config);
        world.note(&(name, &key));
        make(&mut world, key);
        world.obey();
        let pause = pick(&mut world.rng, &[1, 100, 500, 2500]);
        let pause = millis(&mut world.rng, 0..pause);
        world.pass(pause);
        world.symptoms.judge(world.now, &world.policy);
    }
    if world.rng.u8(..8) > 0 {
        recover(&mut world);
        world.symptoms.check_all_end(world.now, &world.policy);
    }
    shut_down(&mut world);
}

fn call(world: &mut World, key: InstanceKey) {
    let others = [Purpose::Call(CallKind::FollowUp), Purpose::Call(CallKind::Blocking), Purpose::ForcedStart];
    let purpose = match world.rng.u8(..10) {
        0 => Purpose::Link(pick(&mut world.rng, &[Room::Free, Room::Any])),
        1 => pick(&mut world.rng, &others),
        2 => Purpose::Call(pick(&mut world.rng, &[CallKind::Canary, CallKind::Canary, CallKind::Forced])),
        _ => FRESH,
    };
    let tool = pick(&mut world.rng, &["a", "a", "b"]);
    world.call(&key, purpose, tool);
}

fn some_call(world: &mut World) -> Option<CallId> {
    let mut call_ids: Vec<_> = world.auditor.open.keys().copied().collect();
    call_ids.sort_unstable_by_key(|call_id| call_id.number);
    world.rng.choice(call_ids)
}

fn hang_up(world: &mut World, _: InstanceKey) {
    if let Some(call_id) = some_call(world) {
        world.settle(call_id, Completion::Cancelled);
    }
}

fn report_activity(world: &mut World, _: InstanceKey) {
    match (some_call(world), world.rng.u8(..3)) {
        (Some(call_id), 0) => world.policy.progress(world.now, call_id),
        (Some(call_id), asking) => world.policy.asking(world.now, call_id, asking == 1),
        (None, _) => {}
    }
}

fn lease(world: &mut World, _: InstanceKey) {
    let Some(call) = some_call(world).filter(|call_id| world.auditor.open[call_id].stage == Stage::Running) else {
        return;
    };
    let key = world.auditor.open[&call].key.clone();
    let length = millis(&mut world.rng, 0..4000);
    let ready = world.policy.is_ready(call.instance);
    let lease = world.policy.lease(world.now, call.instance, World::request(FRESH, "a"), length);
    if ready && let Some(call_id) = lease {
        world.auditor.opened(call_id, &key, Stage::Leased { until: world.now + length });
    }
}

fn fault(world: &mut World, key: InstanceKey) {
    use InstanceErrorKind::*;
    let kind =
        pick(&mut world.rng, &[Unreachable, Lost, BadReply, TooLarge, RateLimited(Duration::from_secs(2)), NeedsAuth]);
    let faults = [
        Misbehaviour::Missing,
        Misbehaviour::DiesAtStart,
        Misbehaviour::DiesWhenReady,
        Misbehaviour::Hangs,
        Misbehaviour::CallsHang,
        Misbehaviour::Leaks,
    ];
    match world.rng.u8(..10) {
        0 | 1 => world.faults.remove(&key.server),
        2 => world.faults.insert(key.server, Misbehaviour::CallsFail(kind)),
        3 => world.faults.insert(key.server, Misbehaviour::Refuses(kind)),
        _ => world.faults.insert(key.server, pick(&mut world.rng, &faults)),
    };
    world.note(&world.faults);
}

fn crash_or_drop(world: &mut World, key: InstanceKey) {
    match world.lives.get(&key).copied() {
        Some((life, true)) if world.rng.bool() => world.report(0..1, life, &key, Report::LinkLost("dropped".into())),
        Some((life, _)) => world.kill(life, &key, 0),
        None => {}
    }
}

fn operate(world: &mut World, key: InstanceKey) {
    let now = world.now;
    let by = Text::from("operator");
    let id = world.policy.id(&key);
    let operator_request = match world.rng.u8(..7) {
        0 => return trip(world, key.server),
        1 => return reset(world, &key.server),
        2 => return cancel(world),
        3 => id.and_then(|id| world.policy.probe(now, id, &by)),
        _ => {
            let removal = pick(&mut world.rng, &[Removal::Evict, Removal::Restart]);
            let force = world.rng.u8(..3) == 0;
            world.note(&(removal, force));
            if removal == Removal::Restart {
                world.auditor.may_start(Some(&key));
            }
            id.and_then(|id| world.policy.remove(now, id, removal, force, &by))
        }
    };
    if let Some(call_id) = operator_request {
        world.auditor.opened(call_id, &key, Stage::OperatorRequest);
    }
}

fn trip(world: &mut World, server: ServerName) {
    let ends = world.rng.bool().then(|| world.now + millis(&mut world.rng, 0..8000));
    world.auditor.holds.insert(server.clone(), ends);
    let (by, at) = Default::default();
    let hold = Hold { server, tool: None, by, reason: None, at, until: None, drained: false };
    world.policy.trip(world.now, hold, world.now, ends);
}

fn reset(world: &mut World, server: &ServerName) {
    world.auditor.holds.remove(server);
    world.policy.reset(world.now, server, None, &Text::default());
    world.symptoms.monitor.reset(world.now, server, None, &Text::default());
}

fn cancel(world: &mut World) {
    let Some(call_id) = some_call(world) else { return };
    if matches!(world.auditor.open[&call_id].stage, Stage::Leased { .. }) {
        world.auditor.ended(call_id);
    }
    world.policy.cancel(world.now, call_id.number, &Text::default());
}

fn agent_leaves(world: &mut World, key: InstanceKey) {
    if let Some(scope) = key.scope {
        world.policy.agent_left(world.now, &scope);
    }
}

fn reload(world: &mut World, key: InstanceKey) {
    let name: Arc<str> = key.server.as_str().into();
    let old = world.config.servers[&name].clone();
    match world.rng.u8(..4) {
        0 if world.config.servers.len() > 1 => drop(world.config.servers.remove(&name)),
        1 => Arc::make_mut(world.config.servers.get_mut(&name).unwrap()).enabled ^= true,
        2 if !world.config.servers.values().any(|server| server.pinned) => world.caps = fleet::caps(&mut world.rng),
        _ => {
            let mut new = fleet::server(&mut world.rng);
            // The auditor counts trials against the number that was in force when they were admitted.
            (new.breaker.half_open_calls, new.pinned) = (old.breaker.half_open_calls, false);
            world.config.servers.insert(name, Arc::new(new));
        }
    }
    world.note(&(&world.caps, world.config.servers.get(key.server.as_str())));
    let proves = world.rng.u8(..4) > 0;
    world.reload(proves);
}

/// Changes only how a server is launched, or restarts it by overlap.
fn roll_out(world: &mut World, key: InstanceKey) {
    if let Some(id) = world.policy.id(&key)
        && world.rng.u8(..3) == 0
    {
        world.policy.restart_beside(world.now, id, &Text::default());
        return;
    }
    let revision = world.rng.u8(..3).to_string();
    Arc::make_mut(world.config.servers.get_mut(key.server.as_str()).unwrap()).launch.args = vec![revision];
    let proves = world.rng.u8(..4) > 0;
    world.reload(proves);
}

fn upgrade(world: &mut World, _: InstanceKey) {
    if world.policy.open_calls() == 0 {
        world.hand_over();
    }
}

fn check_rows(world: &World) {
    for (_, row) in world.policy.rows() {
        world.auditor.check_row(world.now, &row, &world.settings(&row.key.server));
    }
    assert_eq!(world.policy.fleet().running, world.auditor.trees.len());
}

/// The policy plans only when room changes, so a plan that nothing called for must find nothing to do.
fn check_plan(world: &mut World) {
    world.pass(Duration::from_millis(300));
    world.policy.resume(world.now);
    assert_eq!(world.policy.next_action(), None, "a change did not lead to a plan");
}

fn finish_calls(world: &mut World) {
    let end = world.now + Duration::from_secs(120);
    while world.auditor.open.values().any(|entry| !matches!(entry.stage, Stage::Leased { .. })) {
        assert!(world.step(end), "no answer to {:?}", world.auditor.open.keys());
    }
}

/// No operator helps, except to lift the holds that operators placed.
fn recover(world: &mut World) {
    world.note(&"the faults stop");
    world.faults.clear();
    agents::NAMES.into_iter().for_each(|agent| agents::reset(world, &agent.into(), None));
    for server in world.auditor.holds.keys().cloned().collect::<Vec<_>>() {
        reset(world, &server);
    }
    world.obey();
    world.measure_soon();
    finish_calls(world);
    for (_, row) in world.policy.rows() {
        let server = world.config.servers.get(row.key.server.as_str());
        if server.is_some_and(|server| server.enabled && (server.scope == Scope::Shared) == row.key.scope.is_none()) {
            serve_again(world, &row.key);
        }
    }
    check_rows(world);
}

fn serve_again(world: &mut World, key: &InstanceKey) {
    let end = world.now + Duration::from_secs(60);
    let closed = |world: &World| {
        let detail = world.policy.detail(world.now, key).unwrap();
        detail.timeline.last().is_none_or(|(_, state)| *state == BreakerState::Closed)
    };
    loop {
        let before = world.successes;
        world.call(key, FRESH, "a");
        finish_calls(world);
        if world.successes > before && closed(world) {
            return;
        }
        assert!(world.now < end, "{key} did not recover");
        if world.successes == before {
            world.pass(Duration::from_secs(2));
        }
    }
}

fn shut_down(world: &mut World) {
    world.note(&"shutdown");
    world.auditor.shutting_down = true;
    world.policy.shut_down(world.now);
    world.obey();
    world.pass(Duration::from_secs(2));
    assert!(world.policy.is_at_rest() && world.auditor.trees.is_empty(), "a tree outlived the supervisor");
    finish_calls(world);
    check_rows(world);
    world.pass(Duration::from_secs(2 * 60 * 60));
    assert_eq!(world.policy.next_deadline(), None);
}
