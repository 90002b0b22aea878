//! Follows second lives, and runs worlds in which nothing goes wrong but the changes that operators make.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use mcpwarden::config::{Caps, IdleTimeout, Scope};
use mcpwarden::model::{InstanceKey, ServerName, Text};
use mcpwarden::policy::{CallId, CallKind, Life, Order, Purpose, Reload};

use crate::auditor::Stage;
use crate::fleet::{millis, pick};
use crate::world::{Misbehaviour, World};

const MOVES: usize = 60;
/// A server with one of these among its arguments does not start.
const BREAKAGES: [(&str, Misbehaviour); 3] =
    [("missing", Misbehaviour::Missing), ("dies", Misbehaviour::DiesAtStart), ("hangs", Misbehaviour::Hangs)];

/// Each instance's second life, with the calls that were in flight on it when it was replaced.
pub type SecondLives = BTreeMap<InstanceKey, (Life, Vec<CallId>)>;

/// The world and its auditor know a second life under this key, so that its tree counts against the caps like any other.
pub fn second_key(key: &InstanceKey) -> InstanceKey {
    InstanceKey { server: ServerName::new(format!("{} beside", key.server)), scope: key.scope.clone() }
}

fn swap<T>(map: &mut BTreeMap<InstanceKey, T>, key: &InstanceKey) {
    let (first, second) = (map.remove(key), map.remove(&second_key(key)));
    map.extend(first.map(|value| (second_key(key), value)));
    map.extend(second.map(|value| (key.clone(), value)));
}

impl World {
    /// Gives the key under which an order is carried out.
    pub fn key_of_life(&mut self, life: Life, key: &InstanceKey, order: Order) -> InstanceKey {
        if order == Order::ResolveSecond {
            self.second_lives.insert(key.clone(), (life, Vec::new()));
        }
        let Some((_, calls)) = self.second_lives.get(key).filter(|(second, _)| *second == life) else {
            return key.clone();
        };
        let is_cut = order == Order::Stop && calls.iter().any(|call| self.auditor.open.contains_key(call));
        assert!(!is_cut, "the old process of {key} is stopped with a call in flight");
        second_key(key)
    }

    pub fn switch(&mut self, life: Life, key: &InstanceKey) {
        assert_eq!(self.second_lives[key].0, life, "a life that was no candidate took over {key}");
        let running = self.auditor.open.iter().filter(|(_, call)| call.key == *key && call.stage == Stage::Running);
        self.second_lives.insert(key.clone(), (self.lives[key].0, running.map(|(id, _)| *id).collect()));
        swap(&mut self.lives, key);
        swap(&mut self.auditor.trees, key);
    }

    pub fn breakage(&self, life: Life) -> Option<Misbehaviour> {
        let settings = self.policy.settings_of_life(life)?;
        BREAKAGES.iter().find(|(word, _)| settings.launch.args.iter().any(|own| own == word)).map(|(_, fault)| *fault)
    }

    pub fn reload(&mut self, proves: bool) {
        self.auditor.may_start(None);
        self.symptoms.monitor.configure(self.now, &self.config);
        self.policy.reload(self.now, &self.config, self.caps, &Reload { proves, ..Reload::default() });
    }

    fn set_arguments(&mut self, server: &ServerName, arguments: Vec<String>) {
        self.note(&("reload", server, &arguments));
        Arc::make_mut(self.config.servers.get_mut(server.as_str()).unwrap()).launch.args = arguments;
        self.reload(true);
    }

    fn finish_changes(&mut self) {
        self.obey();
        self.pass(Duration::from_secs(200));
    }
}

/// Makes a fleet whose every instance serves, with room for all of them and perhaps for an overlap or two.
fn calm_world(seed: u64, trace: bool) -> (World, Vec<InstanceKey>) {
    let mut world = World::new(seed, trace);
    world.config.agents = Default::default();
    world.config.fleet.queue_timeout = Duration::from_secs(300);
    let mut keys = Vec::new();
    for (name, server) in &mut world.config.servers {
        let server = Arc::make_mut(server);
        server.idle_timeout = IdleTimeout::Off;
        let scopes = if server.scope == Scope::Shared { vec![None] } else { vec![Some("x".into()), Some("y".into())] };
        keys.extend(scopes.into_iter().map(|scope| InstanceKey { server: (&**name).into(), scope }));
    }
    let owned = keys.iter().filter(|key| world.settings(&key.server).launch.command.is_some()).count();
    world.caps = Caps { servers: owned.max(1) + world.rng.usize(..3), memory: None };
    world.reload(false);
    keys.iter().for_each(|key| world.call(key, Purpose::Call(CallKind::Fresh), "a"));
    world.finish_changes();
    (world, keys)
}

/// Whatever is reloaded, every call must be served, and in the end every instance runs as the file says.
pub fn run(seed: u64, trace: bool) {
    let (mut world, keys) = calm_world(seed, trace);
    let mut calls = world.successes;
    for turn in 0..MOVES {
        let key = pick(&mut world.rng, &keys);
        let is_serving = world.policy.id(&key).is_some_and(|id| world.policy.is_serving(id));
        let has_served = is_serving || world.policy.fallback(&key.server).is_some();
        match world.rng.u8(..12) {
            0 | 1 if has_served => {
                let (word, _) = pick(&mut world.rng, &BREAKAGES);
                world.set_arguments(&key.server, vec![word.into()]);
            }
            2 => world.set_arguments(&key.server, vec![turn.to_string()]),
            3 => world.set_arguments(&key.server, Vec::new()),
            4 => drop(world.policy.restart_beside(world.now, world.policy.id(&key).unwrap(), &Text::default())),
            5 if world.policy.open_calls() == 0 => world.hand_over(),
            _ => {
                calls += 1;
                world.call(&key, Purpose::Call(CallKind::Fresh), "a");
            }
        }
        world.obey();
        let longest = pick(&mut world.rng, &[1, 100, 1000, 5000]);
        let pause = millis(&mut world.rng, 0..longest);
        world.pass(pause);
    }
    keys.iter().for_each(|key| world.set_arguments(&key.server, Vec::new()));
    world.finish_changes();
    assert_eq!(world.successes, calls, "a change failed a call");
    for (_, row) in world.policy.rows() {
        assert_eq!((&row.stale, &row.rollout), (&None, &None), "{} has not settled", row.key);
        assert_eq!(world.policy.settings(&row.key), Some(world.settings(&row.key.server)));
    }
    assert_eq!(world.policy.fleet().running, world.auditor.trees.len());
}
