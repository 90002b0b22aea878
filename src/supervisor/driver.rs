//! The one task that keeps the policy's deadlines and hands out its orders.

use super::Handle;
use crate::clock;
use crate::policy::{Action, Order};

impl Handle {
    pub(super) async fn drive(self) {
        loop {
            let (chores, alarm) = self.with(|state, now| {
                let runners = &state.runners;
                state.policy.tick(now, |id| runners.get(&id)?.link.as_ref()?.last_reply());
                state.take_up_actions();
                state.alarm = state.policy.next_deadline();
                (std::mem::take(&mut state.chores), state.alarm)
            });
            for chore in chores {
                self.carry_out(chore);
            }
            let woken = self.0.work.notified();
            match alarm {
                Some(alarm) => drop(tokio::time::timeout(alarm - clock::now(), woken).await),
                None => woken.await,
            }
        }
    }

    fn carry_out(&self, chore: Action) {
        match chore {
            Action::Order(life, key, order) => {
                let subject = self.subject(life, key);
                match order {
                    Order::Resolve => subject.resolve(),
                    Order::Start => subject.start(),
                    Order::Reconnect => subject.reconnect(),
                    Order::Probe(number) => subject.probe(number),
                    Order::ReplaceIdleConnections => subject.replace_idle_connections(),
                    Order::Stop => subject.stop(),
                }
            }
            Action::Forget(id, key) => {
                let runner = self.0.state.lock().runners.remove(&id);
                if let Some(runner) = runner.filter(|_| key.scope.is_some()) {
                    self.0.state.lock().last_logs.insert(key.server.clone(), runner.log);
                }
                self.catalogs().forget_instance(&key);
            }
            Action::Decide(..) | Action::Record(_) | Action::HoldsChanged => {}
        }
    }
}
