//! The one task that keeps the policy's deadlines and hands out its orders.

use super::Handle;
use crate::policy::{Action, Order};
use crate::sys::clock;

impl Handle {
    pub(super) async fn drive(self) {
        loop {
            let (pending_actions, next_wake) = self.with(|state, now| {
                let resources = &state.resources;
                state.policy.tick(now, |id| resources.get(&id)?.link.as_ref()?.last_reply());
                state.apply_actions();
                state.next_wake = state.policy.next_deadline();
                (std::mem::take(&mut state.pending_actions), state.next_wake)
            });
            self.start_looks();
            for action in pending_actions {
                self.carry_out(action);
            }
            let woken = self.0.work.notified();
            match next_wake {
                Some(next_wake) => drop(tokio::time::timeout(next_wake - clock::now(), woken).await),
                None => woken.await,
            }
        }
    }

    fn carry_out(&self, action: Action) {
        match action {
            Action::Order(life, key, order) => {
                log::debug!("{key}: the policy orders {order:?}");
                let runner = self.runner(life, key);
                match order {
                    Order::Resolve => runner.resolve(),
                    Order::ResolveSecond => runner.resolve_second(),
                    Order::Start => runner.start(),
                    Order::Reconnect => runner.reconnect(),
                    Order::Probe(number) => runner.probe(number),
                    Order::ReplaceIdleConnections => runner.replace_idle_connections(),
                    Order::Stop => runner.stop(),
                }
            }
            Action::Switch(life, key) => self.runner(life, key).take_over(),
            Action::Forget(id, key) => {
                let resources = self.0.state.lock().resources.remove(&id);
                if key.scope.is_some()
                    && let Some(resources) = resources
                {
                    self.0.state.lock().last_logs.insert(key.server.clone(), resources.log);
                }
                self.catalogs().forget_instance(&key);
            }
            Action::Decide(..) | Action::Record(_) | Action::Diagnose(..) | Action::HoldsChanged => {}
        }
    }
}
