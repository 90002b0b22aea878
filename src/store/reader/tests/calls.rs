use super::*;
use crate::history::MAX_UNSAVED_CALLS;
use crate::model::{ErrorText, ErrorTextMode, Secrets};

fn ids(page: &CallPage) -> Vec<u64> {
    page.calls.iter().map(|call| call.id).collect()
}

fn totals(reader: &Reader) -> Vec<(String, u64, u64)> {
    let agents = ask!(reader, Totals, HistoryQuery::Totals(CallFilter::default()));
    agents.iter().map(|agent| (agent.name.to_string(), agent.calls, agent.ok)).collect()
}

#[test]
fn calls_are_found_by_each_filter_and_by_id_across_zones_and_a_clock_set_back() {
    let mut rig = Rig::new();
    let began = rig.wall();
    for (server, agent, end) in [("db", "a", CallEnd::OK), ("wiki", "a", error()), ("db", "b", refused())] {
        rig.call(server, agent, end);
        rig.pass(700);
    }
    rig.set_clock_back(seconds(3600));
    rig.call("wiki", "b", CallEnd::OK);
    let (reader, all) = (rig.reader(), CallFilter::default);
    for (filter, expected) in [
        (all(), vec![1, 2, 3, 4]),
        (CallFilter { failed: true, ..all() }, vec![2, 3]),
        (CallFilter { failed: true, agent: Some("b".into()), ..all() }, vec![3]),
        (CallFilter { server: Some("wiki".into()), tool: Some("query".into()), ..all() }, vec![2, 4]),
        (CallFilter { tool: Some("' OR ''='".into()), ..all() }, vec![]),
        (CallFilter { period: Period { since: None, until: Some(began) }, ..all() }, vec![1, 4]),
        (CallFilter { period: Period { since: Some(began + seconds(1)), until: None }, ..all() }, vec![2, 3]),
    ] {
        assert_eq!(ids(&newest_calls(&reader, filter.clone())), expected, "{filter:?}");
    }
    for id in 1..=5 {
        assert_eq!(ids(&ask!(reader, Calls, HistoryQuery::Call { id })), Vec::from_iter((id < 5).then_some(id)));
    }
    let page =
        |after, before| ask!(reader, Calls, HistoryQuery::Calls(CallQuery { after, before, limit: 2, filter: all() }));
    let (first, last) = (page(Some(0), None), page(None, None));
    assert_eq!((ids(&first), ids(&page(Some(first.last_seq), None))), (vec![1, 2], vec![3, 4]));
    assert_eq!((ids(&last), ids(&page(None, Some(last.calls[0].seq)))), (vec![3, 4], vec![1, 2]));
    assert_eq!(rig.database.load(began).unwrap().last_call_id, 4);
}

#[test]
fn in_a_flood_totals_stay_exact_and_one_agents_failures_hide_no_others() {
    let mut rig = Rig::new();
    for _ in 0..3000 {
        rig.call("db", "flood", CallEnd::OK);
        rig.call("db", "flood", refused());
    }
    let victim = rig.call("db", "victim", refused());
    rig.pass(700);
    rig.call("db", "victim", CallEnd::OK);
    let reader = rig.reader();
    assert_eq!(totals(&reader), [("flood".into(), 6000, 3000), ("victim".into(), 2, 1)]);
    assert_eq!(ids(&ask!(reader, Calls, HistoryQuery::Call { id: victim })), [victim]);
    let listed = newest_calls(&reader, CallFilter { agent: Some("flood".into()), ..CallFilter::default() });
    assert_eq!(listed.counted_only, 2500 + 1000);
    let uptime = rig.uptime("db", seconds(3600));
    assert_eq!((uptime.calls, uptime.ok), (6002, 3001));
}

#[test]
fn while_the_disk_is_full_memory_is_bounded_and_afterwards_totals_and_frames_are_right() {
    let mut rig = Rig::new();
    rig.save();
    rig.database.connection.execute_batch("PRAGMA max_page_count = 1").unwrap();
    let victim = rig.call("db", "victim", refused());
    rig.set_breaker("db", BreakerState::Open);
    for second in 0..30 {
        (0..1000).for_each(|_| _ = rig.call("db", "flood", refused()));
        rig.pass(1);
        assert!(rig.unsaved.records.calls.len() <= MAX_UNSAVED_CALLS);
        if second == 0 {
            assert!(rig.database.write(&rig.unsaved, rig.snapshot.wall).is_err());
        }
    }
    rig.database.connection.execute_batch("PRAGMA max_page_count = 1000000").unwrap();
    let reader = rig.reader();
    assert_eq!(totals(&reader), [("flood".into(), 30_000, 0), ("victim".into(), 1, 0)]);
    assert_eq!(ids(&ask!(reader, Calls, HistoryQuery::Call { id: victim })), [victim]);
    assert_eq!(seek(&reader, Seek::End).unwrap().servers, rig.snapshot.servers);
}

#[test]
fn only_kept_error_text_and_no_secret_reaches_the_file() {
    let _secrets = Secrets::new(["persimmon-key"]);
    let mut rig = Rig::new();
    for (mode, words) in [(ErrorTextMode::Shown, "shown pelican"), (ErrorTextMode::Kept, "kept heron")] {
        rig.call("db", "agent persimmon-key", CallEnd::server_error(None, ErrorText::read(mode, || Some(words))));
    }
    rig.change("db", |row| {
        row.state = State::Failed;
        row.error_text = ErrorText::read(ErrorTextMode::Shown, || Some("shown pelican"));
    });
    let reader = rig.reader();
    let file = String::from_utf8_lossy(&std::fs::read(rig.path()).unwrap()).into_owned();
    assert!(file.contains("kept heron") && !file.contains("pelican") && !file.contains("persimmon"));
    assert_eq!(seek(&reader, Seek::End).unwrap().servers[0].error_text, None);
    assert_eq!(rig.recorder.error_of(1).unwrap().for_operator().as_str(), "shown pelican");
    assert_eq!(
        ids(&newest_calls(&reader, CallFilter { agent: Some("agent persimmon-key".into()), ..Default::default() })),
        [1, 2]
    );
}
