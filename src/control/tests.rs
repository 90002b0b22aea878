use std::sync::{Arc, Weak};
use std::time::Duration;

use serde_json::json;
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinHandle, yield_now};

use super::access::PeerIds;
use super::client::SILENCE_TIMEOUT;
use super::connection::{self, STALL_TIMEOUT};
use super::limit::{ConnectionLimit, MAX_CONNECTIONS, MAX_PER_ACCOUNT};
use super::protocol::*;
use super::server::Shared;
use super::update::Update;
use super::*;
use crate::config::{self, Config};
use crate::model::{Cause, InstanceKey};
use crate::snapshot::*;
use crate::sys::descriptors::Descriptors;
use crate::sys::paths::{self, StateDir};

const OWNER: PeerIds = PeerIds { uid: 0, gid: 0 };
const OPERATOR: PeerIds = PeerIds { uid: 4_000_001, gid: 4_000_010 };
const VIEWER: PeerIds = PeerIds { uid: 4_000_002, gid: 4_000_020 };
const STRANGER: PeerIds = PeerIds { uid: 4_000_003, gid: 4_000_030 };

fn crash() -> Cause {
    Cause { summary: "exited with status 3".into(), stderr: Some("private words".into()) }
}

fn row(name: &str, restarts: u64) -> Arc<Row> {
    Arc::new(Row { key: InstanceKey::shared(name), restarts, ..Row::default() })
}

fn trip() -> Command {
    ServerCommand::Trip { server: "db".into(), tool: None, reason: None, duration: None }.into()
}

/// The supervisor's end of the channels. It answers events with a crash, and all else with who asked.
struct FakeSupervisor {
    snapshots: watch::Sender<Snapshot>,
    config: watch::Sender<Arc<Config>>,
    commander: Commander,
    asked: mpsc::UnboundedReceiver<Command>,
    folder: TempDir,
}

impl FakeSupervisor {
    fn new() -> Self {
        let (commander, mut requests) = Commander::channel("nobody".into());
        let (record, asked) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Some(Request { command, by, reply }) = requests.recv().await {
                let answer = match command {
                    Command::Query(Query::Events(_)) => Reply::Events(vec![Event::new(EventKind::Exited, crash())]),
                    _ => Reply::Done(vec![by]),
                };
                record.send(command).unwrap();
                reply.send(Ok(answer)).unwrap();
            }
        });
        let [operators, viewers] = [OPERATOR, VIEWER].map(|peer| Some(peer.gid.to_string()));
        let config = Config { control: config::Control { socket: None, operators, viewers }, ..Config::default() };
        let snapshots = watch::Sender::new(Snapshot { servers: vec![row("db", 0)], ..Snapshot::default() });
        Self { snapshots, config: watch::Sender::new(config.into()), commander, asked, folder: TempDir::new().unwrap() }
    }

    fn state(&self) -> StateDir {
        StateDir::at(self.folder.path().into())
    }

    fn target(&self) -> Target {
        Target::Socket(self.state().control_socket())
    }

    fn supervisor(&self) -> Supervisor {
        let (snapshots, config) = (self.snapshots.subscribe(), self.config.subscribe());
        Supervisor { snapshots, refresh: Box::new(|| {}), commander: self.commander.clone(), config }
    }

    fn start(&self, inherited: Option<(Saved, &mut Descriptors)>) -> Server {
        Server::start(self.supervisor(), &self.state(), inherited).unwrap()
    }

    /// A connection that the kernel says is from `peer`.
    async fn connect(&self, peer: PeerIds, read_only: bool) -> RawClient {
        let shared = Shared::new(self.supervisor());
        let (near, far) = UnixStream::pair().unwrap();
        let served = tokio::spawn(async move {
            let guard = shared.limit.take(peer).unwrap();
            connection::serve(far, peer, &guard, &shared).await
        });
        let (reader, mut writer) = near.into_split();
        let mut lines = Lines::new(reader, MAX_FRAME_BYTES);
        let greeting = Greeting::find(&lines.next().await.unwrap()).unwrap();
        writer.write_all(&encode(&Hello { follow: true, read_only }).unwrap()).await.ok();
        RawClient { greeting, lines, writer, served, snapshot: Snapshot::default(), heard: String::new() }
    }
}

/// A client that checks nothing on its own side.
struct RawClient {
    greeting: Greeting,
    lines: Lines<OwnedReadHalf>,
    writer: OwnedWriteHalf,
    served: JoinHandle<std::io::Result<()>>,
    snapshot: Snapshot,
    heard: String,
}

impl RawClient {
    async fn ask(&mut self, command: impl serde::Serialize) -> Answer {
        self.writer.write_all(&encode(&Ask { id: 7, command }).unwrap()).await.unwrap();
        loop {
            let line = String::from_utf8(self.lines.next().await.unwrap()).unwrap();
            self.heard += &line;
            match serde_json::from_str(&line).unwrap() {
                Frame::Answer { answer, .. } => return answer,
                Frame::Update(update) => update.apply(&mut self.snapshot),
                Frame::Alive => {}
            }
        }
    }
}

#[test]
fn updates_rebuild_every_snapshot_however_many_are_skipped() {
    let mut random = fastrand::Rng::with_seed(11);
    let (mut sent, mut rebuilt, mut real, mut seq) = (Snapshot::default(), Snapshot::default(), Snapshot::default(), 0);
    for _ in 0..300 {
        real.servers = ('a'..='h').map(|name| row(&name.to_string(), random.u64(..2))).collect();
        real.servers.retain(|_| random.bool());
        real.fleet.running = random.usize(..2);
        for _ in 0..[0, 1, RECENT_EVENTS + 5][random.usize(..3)] {
            seq += 1;
            real.events.push(Arc::new(Event { seq, ..Event::new(EventKind::Ready, "ready") }));
        }
        real.events.drain(..real.events.len().saturating_sub(RECENT_EVENTS));
        if random.bool() {
            let line = encode(&Update::between(&sent, &real)).unwrap();
            serde_json::from_slice::<Update>(&line).unwrap().apply(&mut rebuilt);
            sent = real.clone();
            assert_eq!(Snapshot { now: real.now, wall: real.wall, ..rebuilt.clone() }, real);
        }
    }
}

#[test]
fn only_the_row_that_changed_is_sent() {
    let fleet = |restarts| Snapshot { servers: vec![row("api", 0), row("db", restarts)], ..Snapshot::default() };
    assert_eq!(Update::between(&fleet(0), &fleet(1)).rows, [row("db", 1)]);
}

#[tokio::test]
async fn each_role_reaches_the_supervisor_with_its_own_commands_only() {
    let mut fake = FakeSupervisor::new();
    let logs = Query::Logs { target: InstanceKey::shared("db"), after: None };
    let upgrade = DaemonCommand::Upgrade { wait: Duration::ZERO };
    let commands = [
        Query::Calls.into(),
        logs.into(),
        trip(),
        DaemonCommand::Reload.into(),
        upgrade.into(),
        CheckCommand::Check(Check {
            server: "db".into(),
            config: "config.toml".into(),
            folder: None,
            fresh: false,
            environment: None,
        })
        .into(),
    ];
    let cases = [(VIEWER, false, 1), (OWNER, true, 2), (OPERATOR, true, 2), (OPERATOR, false, 3), (OWNER, false, 6)];
    for (peer, read_only, allowed) in cases {
        let mut client = fake.connect(peer, read_only).await;
        for (index, command) in commands.iter().enumerate() {
            let answer = client.ask(command).await;
            assert_eq!(answer.is_ok(), index < allowed, "{peer:?} {command:?}: {answer:?}");
            assert_eq!(fake.asked.try_recv().is_ok(), index < allowed);
        }
    }
    assert!(fake.connect(OPERATOR, false).await.ask(DaemonCommand::Stop).await.is_err());
}

#[tokio::test]
async fn an_action_is_signed_with_the_peers_account() {
    let fake = FakeSupervisor::new();
    assert_eq!(fake.connect(OPERATOR, false).await.ask(trip()).await, Ok(Reply::Done(vec!["uid 4000001".into()])));
}

#[tokio::test]
async fn a_stranger_is_told_whom_to_ask_and_sees_nothing() {
    let fake = FakeSupervisor::new();
    let mut client = fake.connect(STRANGER, false).await;
    assert!(client.greeting.refusal.unwrap().contains("[control]"));
    assert!(client.lines.next().await.is_err());
}

#[tokio::test]
async fn a_viewer_sees_no_stderr_anywhere_and_an_operator_does() {
    let fake = FakeSupervisor::new();
    let breaker = BreakerView { cause: Some(crash()), ..BreakerView::default() };
    let crashed = Row {
        last_error: Some(crash()),
        log_tail: vec![LogLine { seq: 1, at: Default::default(), text: "private words".into() }],
        tool_breakers: vec![("query".into(), breaker.clone())],
        breaker,
        ..Row::default()
    };
    let events = vec![Arc::new(Event::new(EventKind::Exited, crash()))];
    fake.snapshots.send_replace(Snapshot { servers: vec![crashed.into()], events, ..Snapshot::default() });
    for (peer, quotes) in [(VIEWER, 0), (OPERATOR, 6)] {
        let mut client = fake.connect(peer, false).await;
        client.ask(Query::Events(EventQuery::default())).await.unwrap();
        assert_eq!(client.heard.matches("private words").count(), quotes, "{}", client.heard);
        assert_eq!(client.heard.matches("exited with status 3").count(), 5);
    }
}

#[tokio::test]
async fn a_reload_that_changes_the_groups_ends_guests_connections_but_not_the_owners() {
    let fake = FakeSupervisor::new();
    let (mut guest, mut owner) = (fake.connect(OPERATOR, false).await, fake.connect(OWNER, false).await);
    guest.ask(trip()).await.unwrap();
    fake.config.send_replace(Arc::default());
    tokio::time::timeout(SILENCE_TIMEOUT, guest.served).await.unwrap().unwrap().unwrap();
    owner.ask(trip()).await.unwrap();
}

#[tokio::test]
async fn a_frozen_reader_holds_no_backlog_and_then_catches_up_at_once() {
    let fake = FakeSupervisor::new();
    let mut client = fake.connect(OWNER, false).await;
    let last_error = Some(Cause::from("x".repeat(4000)));
    let mut published: Vec<Weak<Row>> = Vec::new();
    for restarts in 1..=1000 {
        let row = Arc::new(Row { restarts, last_error: last_error.clone(), ..Row::default() });
        published.push(Arc::downgrade(&row));
        fake.snapshots.send_modify(|snapshot| snapshot.servers = vec![row]);
        yield_now().await;
    }
    assert!(published.iter().filter(|row| row.strong_count() > 0).count() <= 2);

    client.ask(Query::Calls).await.unwrap();
    assert_eq!(client.snapshot.servers[0].restarts, 1000);
    assert!(client.heard.lines().count() < 500, "only what the kernel had taken is replayed");
}

#[tokio::test]
async fn a_reader_that_stays_frozen_is_dropped() {
    let fake = FakeSupervisor::new();
    let mut client = fake.connect(OWNER, false).await;
    client.ask(Query::Calls).await.unwrap();
    tokio::time::pause();
    let began = tokio::time::Instant::now();
    fake.snapshots.send_modify(|snapshot| snapshot.servers = (1000..4000).map(|n| row(&n.to_string(), 0)).collect());
    assert_eq!(client.served.await.unwrap().unwrap_err().kind(), std::io::ErrorKind::TimedOut);
    assert!((STALL_TIMEOUT..STALL_TIMEOUT * 2).contains(&began.elapsed()));
}

#[tokio::test]
async fn an_unknown_command_fails_alone_and_an_endless_line_ends_the_connection() {
    let fake = FakeSupervisor::new();
    let mut client = fake.connect(OWNER, false).await;
    assert!(client.ask(json!({"teleport": {}})).await.unwrap_err().misuse);
    client.ask(trip()).await.unwrap();

    client.writer.write_all(&[b' '; MAX_ASK_BYTES]).await.unwrap();
    let ended = tokio::time::timeout(SILENCE_TIMEOUT, client.served).await.unwrap().unwrap();
    assert!(ended.unwrap_err().to_string().contains("longer than"));
}

#[test]
fn an_accounts_oldest_silent_connection_makes_room_and_a_working_one_never_does() {
    let limit = Arc::new(ConnectionLimit::default());
    let mut taken: Vec<_> = (0..MAX_PER_ACCOUNT).map(|_| limit.take(VIEWER).unwrap()).collect();
    taken[0].mark_working();
    taken.push(limit.take(VIEWER).unwrap());
    let displaced: Vec<_> = (0..taken.len()).filter(|&index| taken[index].displaced.is_cancelled()).collect();
    assert_eq!(displaced, [1]);

    taken.iter().for_each(|guard| guard.mark_working());
    assert!(limit.take(VIEWER).is_none() && limit.take(OPERATOR).is_some());
    taken.pop();
    assert!(limit.take(VIEWER).is_some());
}

#[test]
fn guests_cannot_lock_the_owner_out() {
    let limit = Arc::new(ConnectionLimit::default());
    let guest = |number| PeerIds { uid: 5_000_000 + number as u32, gid: 0 };
    let _taken: Vec<_> = (0..MAX_CONNECTIONS).map(|number| limit.take(guest(number)).unwrap()).collect();
    assert!(limit.take(OPERATOR).is_none() && limit.take(OWNER).is_some());
}

#[tokio::test]
async fn an_attachment_keeps_its_last_snapshot_refuses_actions_and_comes_back() {
    let mut fake = FakeSupervisor::new();
    let server = fake.start(None);
    let (mut snapshots, commander) = attach(Client::open(&fake.target(), Purpose::Operate).await.unwrap());
    server.shutdown().await;
    let lost = snapshots.wait_for(|snapshot| snapshot.attachment.lost.is_some()).await.unwrap().clone();
    assert_eq!(lost.servers, [row("db", 0)]);
    assert!(commander.ask(trip()).await.unwrap_err().to_string().contains("nothing was sent"));

    fake.snapshots.send_modify(|snapshot| snapshot.servers = vec![row("api", 0)]);
    let _server = fake.start(None);
    let back = snapshots.wait_for(|snapshot| snapshot.attachment.lost.is_none()).await.unwrap().clone();
    assert_eq!(back.servers, [row("api", 0)]);
    commander.ask(Query::Calls).await.unwrap();
    assert_eq!(fake.asked.recv().await, Some(Query::Calls.into()), "the refused action was not kept for later");
}

#[tokio::test]
async fn a_client_that_comes_during_a_handover_is_served_by_the_next_binary() {
    let (fake, mut descriptors) = (FakeSupervisor::new(), Descriptors::default());
    let saved = fake.start(None).save(&mut descriptors).unwrap();
    let early = paths::connect(&fake.state().control_socket()).unwrap();
    early.set_nonblocking(true).unwrap();
    let _server = fake.start(Some((saved, &mut descriptors)));
    let line = Lines::new(UnixStream::from_std(early).unwrap(), MAX_ASK_BYTES).next().await.unwrap();
    assert_eq!(Greeting::find(&line).unwrap().protocol, PROTOCOL);
}

/// Sends each client these bytes, and then nothing.
fn impostor(fake: &FakeSupervisor, words: &'static [u8]) {
    let listener = tokio::net::UnixListener::bind(fake.state().control_socket()).unwrap();
    tokio::spawn(async move {
        let mut held = Vec::new();
        while let Ok((mut stream, _)) = listener.accept().await {
            stream.write_all(words).await.unwrap();
            held.push(stream);
        }
    });
}

#[tokio::test]
async fn another_protocol_is_refused_with_the_remedy_but_can_still_be_replaced() {
    let fake = FakeSupervisor::new();
    impostor(&fake, b"caf\xe9\nno mail{\"mcpwarden\":99,\"version\":\"9.0.0\",\"novel\":1}\n");
    let complaint = Client::open(&fake.target(), Purpose::Operate).await.err().unwrap().to_string();
    assert!(complaint.contains("9.0.0") && complaint.contains("mcpwarden upgrade"), "{complaint}");
    assert!(Client::open(&fake.target(), Purpose::Replace).await.is_ok());
}

#[tokio::test]
async fn a_silent_supervisor_is_given_up_on() {
    let fake = FakeSupervisor::new();
    impostor(&fake, b"{\"mcpwarden\":1}\n");
    let mut client = Client::open(&fake.target(), Purpose::Replace).await.unwrap();
    tokio::time::pause();
    let failure = client.ask(DaemonCommand::Stop).await.unwrap_err().to_string();
    assert!(failure.contains("not answered") && failure.contains("may or may not"), "{failure}");
}

#[test]
fn what_a_later_release_sends_is_passed_over_or_fails_only_its_own_command() {
    for unknown in [r#""teleport""#, r#"{"teleport":{"to":1}}"#] {
        assert!(matches!(Frame::parse(unknown.as_bytes()), Ok(Frame::Alive)));
    }
    let answer = Frame::parse(br#"{"answer":{"id":7,"answer":{"Ok":{"teleported":[]}}}}"#);
    assert!(matches!(answer, Ok(Frame::Answer { id: 7, answer: Err(_) })), "{answer:?}");
    assert!(Frame::parse(br#"{"update":{}}"#).is_err() && Frame::parse(b"not JSON").is_err());

    let mut row = serde_json::to_value(row("db", 0)).unwrap();
    (row["state"], row["next"], row["colour"]) = (json!("asleep"), json!([[5, "wake"]]), json!("red"));
    let row: Row = serde_json::from_value(row).unwrap();
    assert_eq!((row.state, row.next[0].1), (State::Unknown, Step::Unknown));
}
