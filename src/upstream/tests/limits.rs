//! A link's limits on connections and waits, just under and just over.

use std::collections::BTreeSet;

use tokio::time::Instant;

use super::http::modern;
use super::*;
use crate::sys::http_client::Connector;
use crate::upstream::room;
use crate::wire::{BUDGET, LARGE_BYTES};

#[tokio::test]
async fn of_a_burst_of_connections_32_are_kept() {
    let (link, mut server, _events) = modern().await;
    let mut ports_of_a_burst = async || {
        let calls: Vec<_> = (0..33).map(|_| call(&link)).collect();
        let mut requests = Vec::new();
        for _ in &calls {
            requests.push(server.next().await);
        }
        let ports: BTreeSet<_> = requests.iter().map(|received| received.port).collect();
        requests.into_iter().for_each(|received| received.answer(json!(1)));
        futures_util::future::join_all(calls.into_iter().map(result)).await;
        // A connection goes back to its pool in a task of its own.
        skip(1).await;
        ports
    };
    let (first, second) = (ports_of_a_burst().await, ports_of_a_burst().await);
    assert_eq!(first.intersection(&second).count(), 32);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_to_connect_fails_after_ten_seconds() {
    // Nobody accepts the connection, so its TLS handshake is never answered.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}/mcp", listener.local_addr().unwrap()).parse().unwrap();
    let (client, began) = (Connector::default().client(&url).unwrap(), Instant::now());
    let error = tokio::time::timeout(Duration::from_secs(60), client.get(url).send()).await.unwrap().unwrap_err();
    assert_eq!((error.is_connect(), began.elapsed().as_secs()), (true, 10));
}

#[tokio::test(start_paused = true)]
async fn a_large_message_waits_for_room_for_eight_seconds_while_others_are_freed() {
    let other_message = bytes::Bytes::from(vec![0; LARGE_BYTES]);
    let free_one = || drop(BUDGET.count(other_message.clone()));
    for (room_after_ms, is_kept) in [(7900, true), (8100, false)] {
        let began = Instant::now();
        let has_room = || {
            free_one();
            began.elapsed() >= Duration::from_millis(room_after_ms)
        };
        assert_eq!(room::wait_for(has_room).await, is_kept, "{room_after_ms}");
    }
}
