//! What is remembered of the agents that private instances belong to.

use std::sync::Arc;

use super::rig::Rig;
use crate::model::InstanceKey;
use crate::relay::state::Agent;
use crate::relay::{PeerInfo, PeerKind};
use crate::wire::Era;

#[tokio::test(start_paused = true)]
async fn the_capabilities_of_the_newest_256_stateless_agents_are_remembered() {
    let rig = Rig::new(Era::Legacy, "scope = 'client'").await;
    let targets = &rig.hub().targets;
    let arrive = |number: u64| {
        let name = Some(format!("agent-{number}").into());
        let agent = Arc::new(Agent::new(number, PeerInfo { name, kind: PeerKind::Stateless, ..Rig::peer_info() }));
        agent.profile(|profile| profile.first_capabilities = Some(r#"{"mine":{}}"#.into()));
        targets.named(&agent, "db").ok().unwrap().key
    };
    let mut keys: Vec<_> = (0..256).map(arrive).collect();
    let is_remembered = |key: &InstanceKey| targets.capabilities_for(key).get("mine").is_some();
    assert!(is_remembered(&keys[0]));
    keys.push(arrive(256));
    assert!(!is_remembered(&keys[0]) && keys[1..].iter().all(is_remembered));
}
