//! Each side of the first release's transcripts is played against the other side of this build.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use super::{fixture, json_values, keeps_all_of, read_fixture};
use crate::harness::*;

struct Transcript {
    text: String,
}

impl Transcript {
    /// Reads a folder's transcripts in the order in which they were captured.
    fn all_in(lab: &Lab, folder: &str) -> Vec<Self> {
        let files = fixture(folder).read_dir().unwrap();
        let mut names: Vec<_> = files.map(|file| file.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names.iter().map(|name| Self { text: read_fixture(lab, &format!("{folder}/{name}")) }).collect()
    }

    fn lines(&self, mark: char) -> impl Iterator<Item = &str> {
        self.text.lines().filter_map(move |line| line.strip_prefix(mark)).map(str::trim_start)
    }

    fn command(&self) -> &str {
        self.lines('$').next().unwrap()
    }

    fn connections(&self) -> impl Iterator<Item = Self> {
        self.text.split("* connection\n").skip(1).map(|text| Self { text: text.into() })
    }

    fn messages(&self, mark: char) -> impl Iterator<Item = Value> {
        self.lines(mark).map(|line| serde_json::from_str(line).unwrap())
    }
}

struct Peer(BufReader<UnixStream>);

impl Peer {
    fn new(stream: UnixStream) -> Self {
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self(BufReader::new(stream))
    }

    /// A peer that has all it needs may hang up before the last line, so a failed write is no error.
    fn send(&mut self, line: impl std::fmt::Display) {
        self.0.get_mut().write_all(format!("{line}\n").as_bytes()).ok();
    }

    fn receive(&mut self) -> Value {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap()
    }
}

/// Says what the released supervisor said, and checks that the client says what the released client did.
fn play_supervisor(transcript: &Transcript, listener: &UnixListener) {
    listener.set_nonblocking(true).unwrap();
    for connection in transcript.connections() {
        let mut client = Peer::new(wait_for("the client connects", || listener.accept().ok()).0);
        for line in connection.text.lines() {
            if let Some(said) = line.strip_prefix("< ") {
                client.send(said);
            } else if let Some(expected) = line.strip_prefix("> ") {
                let mut expected: Value = serde_json::from_str(expected).unwrap();
                let heard = client.receive();
                // `--since` counts back from the present.
                if let Some(since) = expected.pointer_mut("/command/events/since") {
                    *since = heard["command"]["events"]["since"].clone();
                }
                assert!(keeps_all_of(&heard, &expected), "`{}` sent {heard}, not {expected}", transcript.command());
            }
        }
    }
}

fn run_against_transcript(lab: &Lab, transcript: &Transcript) -> Run {
    std::fs::remove_file(lab.path("played")).ok();
    let listener = UnixListener::bind(lab.path("played")).unwrap();
    let arguments: Vec<_> = ["--socket", "played"].into_iter().chain(transcript.command().split(' ')).collect();
    std::thread::scope(|scope| {
        scope.spawn(|| play_supervisor(transcript, &listener));
        lab.run(&arguments)
    })
}

#[test]
fn our_commands_print_what_they_did_for_the_released_supervisor() {
    let lab = Lab::new();
    lab.configure(&lab.mock("db", Legacy).entry(""));
    for transcript in Transcript::all_in(&lab, "control") {
        let run = run_against_transcript(&lab, &transcript);
        let command = transcript.command();
        assert_eq!(run.code, transcript.lines('?').next().unwrap().parse().ok(), "{command}: {run:?}");
        let printed = transcript.lines('=').collect::<Vec<_>>().join("\n");
        if command.contains("--json") {
            let mut released = json_values(&printed);
            remove_explanations(&mut released);
            assert!(keeps_all_of(&json_values(&run.stdout), &released), "{command}: {printed}\n{}", run.stdout);
        } else if let Some(last_line) = printed.lines().last() {
            assert!(run.stdout.contains(last_line), "{command}: {printed}\n{run:?}");
        }
    }
}

/// The client words these sentences itself, and may word them better.
fn remove_explanations(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|key, _| !["why", "next", "impact"].contains(&key.as_str()));
            fields.values_mut().for_each(remove_explanations);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_explanations),
        _ => {}
    }
}

#[test]
fn our_connect_understands_the_released_supervisor() {
    let lab = Lab::new();
    let transcripts = Transcript::all_in(&lab, "connect");
    let runs: Vec<_> = transcripts.iter().map(|transcript| run_against_transcript(&lab, transcript)).collect();
    let [accepted, refused] = &runs[..] else { panic!("{runs:?}") };
    assert_eq!((accepted.code, refused.code), (Some(0), Some(2)), "{runs:?}");
    assert!(refused.stderr.contains("No server is named absent"), "{refused:?}");
}

#[test]
fn our_supervisor_answers_the_released_connect() {
    let lab = Lab::new();
    let _warden = lab.serve(&lab.mock("db", Legacy).entry(""));
    for transcript in Transcript::all_in(&lab, "connect") {
        let mut supervisor = Peer::new(UnixStream::connect(lab.path("state/agents")).unwrap());
        transcript.lines('>').for_each(|hello| supervisor.send(hello));
        let welcome = supervisor.receive();
        let released = transcript.messages('<').next().unwrap();
        assert_eq!((&welcome["mcpwarden"], &welcome["misuse"]), (&released["mcpwarden"], &released["misuse"]));
        assert_eq!(welcome["refused"].is_string(), released["refused"].is_string(), "{welcome}");
    }
}

/// Names the variant of an answer, such as `Ok/done` or `Err`.
fn kind_of_answer(frame: &Value) -> Option<String> {
    let answer = &frame.get("answer")?["answer"];
    let reply = answer["Ok"].as_object().and_then(|reply| reply.keys().next());
    Some(reply.map_or("Err".into(), |kind| format!("Ok/{kind}")))
}

#[test]
fn our_supervisor_obeys_the_released_commands() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let mut warden = lab.serve(&db.entry(""));
    let mut agent = warden.agent("/mcp/db", Legacy);
    agent.begin_call("hang", json!({}));
    db.expect("tools/call", 1);
    let call = lab.run(&["calls", "--json"]).json()["calls"][0]["id"].clone();

    for connection in Transcript::all_in(&lab, "control").iter().flat_map(Transcript::connections) {
        let mut answers = connection.messages('<').filter_map(|frame| kind_of_answer(&frame)).peekable();
        if answers.peek().is_none() {
            continue;
        }
        let mut supervisor = Peer::new(UnixStream::connect(lab.path("state/control")).unwrap());
        assert_eq!(supervisor.receive()["mcpwarden"], 1);
        let mut requests = connection.messages('>');
        supervisor.send(requests.next().unwrap());
        for (mut request, released) in requests.zip(answers) {
            if request["command"].get("cancel").is_some() && released != "Err" {
                request["command"]["cancel"]["call"] = call.clone();
            }
            supervisor.send(&request);
            let answer = std::iter::repeat_with(|| supervisor.receive()).find(|frame| frame.get("answer").is_some());
            assert_eq!(answer.as_ref().and_then(kind_of_answer), Some(released), "{request} got {answer:?}");
        }
    }
    assert_eq!(agent.finish().refusal()["reason"], "cancelled");
    assert!(warden.process.wait().success());
}
