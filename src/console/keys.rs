//! Holds the one table of keys, from which dispatch, the hints and the help screen are all made.

use super::app::View::{self, *};
use super::dialog::Verb;
use super::input::Key::{self, Char, Ctrl};
use super::rewind::Move;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Move(Motion),
    NextProblem,
    Show(View),
    Open,
    NextTab,
    PreviousTab,
    Filter,
    Failures,
    Travel(Move),
    TypeTime,
    NextWindow,
    WholeFleet,
    Sort,
    Invert,
    Mark,
    MarkAll,
    MarkAcrossHosts,
    Fold,
    Probe,
    Confirm(Verb),
    Back,
    Repaint,
    Quit,
}

impl Action {
    pub fn changes_things(self) -> bool {
        matches!(self, Self::Probe | Self::Confirm(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Motion {
    Up,
    Down,
    PageUp,
    PageDown,
    First,
    Last,
}

impl Motion {
    pub fn apply(self, index: usize, length: usize, page: usize) -> usize {
        let moved = match self {
            Self::Up => index.saturating_sub(1),
            Self::Down => index + 1,
            Self::PageUp => index.saturating_sub(page),
            Self::PageDown => index + page,
            Self::First => 0,
            Self::Last => length,
        };
        moved.min(length.saturating_sub(1))
    }
}

pub struct Binding {
    pub keys: &'static [Key],
    pub action: Action,
    pub views: &'static [View],
    /// A binding with no help is told of by another of the same key.
    pub help: &'static str,
    /// This is the key's word in the footer and its rank there. The highest ranks are dropped first when room runs
    /// short.
    pub hint: Option<(&'static str, u8)>,
}

const fn bind(keys: &'static [Key], action: Action, views: &'static [View], help: &'static str) -> Binding {
    Binding { keys, action, views, help, hint: None }
}

impl Binding {
    const fn hint(mut self, word: &'static str, rank: u8) -> Self {
        self.hint = Some((word, rank));
        self
    }
}

#[rustfmt::skip]
const ALL: &[View] =
    &[Servers, Detail, Tools, Logs, Calls, Call, Agents, Evictions, Events, Incidents, Timeline, Charts, Uptime, Hosts, Help];
const ONE_SERVER: &[View] = &[Servers, Detail, Logs];
const HOLDABLE: &[View] = &[Servers, Detail, Logs, Agents];
const LISTS: &[View] = &[Servers, Tools, Logs, Calls, Agents, Evictions, Events, Incidents, Uptime, Hosts];

#[rustfmt::skip]
pub const SECTIONS: &[(&str, &[Binding])] = &[
    ("Find", &[
        bind(&[Char('n')], Action::NextProblem, ALL, "next problem: why, who is hurt").hint("next problem", 1),
        bind(&[Key::Enter], Action::Open, &[Servers, Logs, Charts], "open what the line is about").hint("detail", 4),
        bind(&[Key::Enter], Action::Open, &[Calls, Incidents, Hosts], "").hint("open", 1),
        bind(&[Key::Enter], Action::Open, &[Evictions, Events], "").hint("its server", 1),
        bind(&[Key::Enter], Action::Open, &[Agents, Tools], "").hint("its calls", 1),
        bind(&[Key::Enter], Action::Open, &[Detail], "").hint("tools", 3),
        bind(&[Key::Enter], Action::Open, &[Uptime], "").hint("its incidents", 1),
        bind(&[Key::Enter], Action::Open, &[Call, Timeline], "").hint("rewind to it", 1),
        bind(&[Char('l')], Action::Show(Logs), &[Servers, Detail], "the server's live log").hint("log", 3),
        bind(&[Char('x')], Action::Failures, &[Servers, Detail, Charts], "the calls that failed").hint("failures", 7),
        bind(&[Char('x')], Action::Failures, &[Calls], "").hint("failures", 1),
        bind(&[Char('/')], Action::Filter, LISTS, "filter: !not, a|b, agent:NAME").hint("filter", 5),
        bind(&[Char('s')], Action::Sort, &[Servers, Agents], "sort").hint("sort", 9),
        bind(&[Char('i')], Action::Invert, &[Servers, Agents], "invert"),
        bind(&[Char('z')], Action::Fold, &[Servers, Evictions, Events], "unfold idle servers or repeats"),
    ]),
    ("Act", &[
        bind(&[Char('p')], Action::Probe, ONE_SERVER, "probe now").hint("probe", 2),
        bind(&[Char('S')], Action::Confirm(Verb::Restart), ONE_SERVER, "restart").hint("restart", 8),
        bind(&[Char('T')], Action::Confirm(Verb::Trip), HOLDABLE, "trip a server or an agent").hint("trip", 2),
        bind(&[Char('R')], Action::Confirm(Verb::Reset), HOLDABLE, "reset: let calls through again").hint("reset", 2),
        bind(&[Char('E')], Action::Confirm(Verb::Evict), ONE_SERVER, "evict: stop until its next call").hint("evict", 2),
        bind(&[Char('D')], Action::Confirm(Verb::Drain), ONE_SERVER, "drain for maintenance").hint("drain", 6),
        bind(&[Char('B')], Action::Confirm(Verb::Rollback), ONE_SERVER, "roll back its packages"),
        bind(&[Char('L')], Action::Confirm(Verb::Reload), ALL, "reload config, after a dry run"),
        bind(&[Char('X')], Action::Confirm(Verb::Cancel), &[Calls], "cancel a call (in Calls)").hint("cancel", 2),
        bind(&[Char(' ')], Action::Mark, &[Servers], "mark").hint("mark", 9),
        bind(&[Char('*')], Action::MarkAll, &[Servers], "mark all"),
        bind(&[Char('*')], Action::WholeFleet, &[Charts], "").hint("fleet or server", 2),
        bind(&[Char('m')], Action::MarkAcrossHosts, &[Servers], "mark it on the other hosts too").hint("mark on hosts", 5),
    ]),
    ("Views", &[
        bind(&[Char('1')], Action::Show(Servers), ALL, "servers"),
        bind(&[Char('2'), Char('c')], Action::Show(Calls), ALL, "calls"),
        bind(&[Char('3'), Char('a')], Action::Show(Agents), ALL, "agents"),
        bind(&[Char('4'), Char('v')], Action::Show(Evictions), ALL, "evictions"),
        bind(&[Char('5'), Char('e')], Action::Show(Events), ALL, "events"),
        bind(&[Char('6')], Action::Show(Incidents), ALL, "incidents"),
        bind(&[Char('7')], Action::Show(Charts), ALL, "charts"),
        bind(&[Char('8'), Char('u')], Action::Show(Uptime), ALL, "uptime"),
        bind(&[Key::Tab], Action::NextTab, ALL, "next view").hint("views", 7),
        bind(&[Key::BackTab], Action::PreviousTab, ALL, "previous"),
        bind(&[Char('0'), Char('o')], Action::Show(Hosts), ALL, "hosts"),
    ]),
    ("Rewind", &[
        bind(&[Char('[')], Action::Travel(Move::StepBack), ALL, "step back").hint("rewind", 4),
        bind(&[Char(']')], Action::Travel(Move::StepForward), ALL, "forward"),
        bind(&[Char('{')], Action::Travel(Move::PreviousIncident), ALL, "to the previous incident"),
        bind(&[Char('}')], Action::Travel(Move::NextIncident), ALL, "to the next incident"),
        bind(&[Char('t')], Action::TypeTime, ALL, "to a time that you type"),
        bind(&[Char('w')], Action::NextWindow, &[Charts, Uptime], "chart 5m, hour, day or week").hint("period", 1),
        bind(&[Char('w')], Action::NextWindow, &[Servers, Detail], ""),
    ]),
    ("Move", &[
        bind(&[Char('j'), Key::Down], Action::Move(Motion::Down), ALL, "down"),
        bind(&[Char('k'), Key::Up], Action::Move(Motion::Up), ALL, "up"),
        bind(&[Char('f'), Key::PageDown], Action::Move(Motion::PageDown), ALL, "page down"),
        bind(&[Char('b'), Key::PageUp], Action::Move(Motion::PageUp), ALL, "page up"),
        bind(&[Char('g'), Key::Home], Action::Move(Motion::First), ALL, "first"),
        bind(&[Char('G'), Key::End], Action::Move(Motion::Last), ALL, "last"),
        bind(&[Key::Escape, Char('h')], Action::Back, ALL, "clear; go back; back to live").hint("back", 1),
        bind(&[Ctrl('l')], Action::Repaint, ALL, "repaint"),
        bind(&[Char('?')], Action::Show(Help), ALL, "this help").hint("help", 0),
        bind(&[Char('q'), Ctrl('c')], Action::Quit, ALL, "quit the console").hint("quit", 0),
    ]),
];

pub fn bindings(view: View) -> impl Iterator<Item = &'static Binding> {
    SECTIONS.iter().flat_map(|(_, bindings)| *bindings).filter(move |binding| binding.views.contains(&view))
}

pub fn action(key: &Key, view: View) -> Option<Action> {
    bindings(view).find(|binding| binding.keys.contains(key)).map(|binding| binding.action)
}

pub fn name(key: &Key) -> String {
    match key {
        Char(' ') => "space".into(),
        Char(character) => character.to_string(),
        Ctrl(character) => format!("^{}", character.to_ascii_uppercase()),
        Key::Escape => "esc".into(),
        Key::BackTab => "s-tab".into(),
        Key::PageUp => "pgup".into(),
        Key::PageDown => "pgdn".into(),
        other => format!("{other:?}").to_lowercase(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_key_has_two_meanings_in_one_view() {
        for &view in ALL {
            for binding in bindings(view) {
                binding.keys.iter().for_each(|key| assert_eq!(action(key, view), Some(binding.action), "{key:?}"));
            }
        }
    }
}
