//! Catches what a command prints while it runs for one of several hosts.

use std::cell::RefCell;
use std::rc::Rc;

use crate::cli::output;
use crate::model::Text;

/// A host that prints more than this is printed as it comes, and is no longer merged with the others.
const MAX_HELD_BYTES: usize = 16 << 20;

tokio::task_local! {
    static CAPTURE: Rc<RefCell<Capture>>;
}

/// A host's name, and the width of the column of names.
#[derive(Clone)]
pub struct Label {
    pub name: String,
    pub width: usize,
}

pub enum Printed {
    Line(String),
    /// One JSON value, as text.
    Json(String),
    /// A line for stderr.
    Note(String),
}

impl Printed {
    pub fn text(&self) -> &str {
        let (Self::Line(text) | Self::Json(text) | Self::Note(text)) = self;
        text
    }

    /// Prints this with its host's name, which a JSON object gains as the field `host`.
    pub fn print(&self, Label { name, width }: &Label) -> anyhow::Result<()> {
        let line = match self {
            Self::Line(text) => format!("{name:<width$}  {text}").trim_end().to_owned(),
            Self::Json(text) => match text.strip_prefix('{') {
                // A host's name has no character that JSON would escape.
                Some(fields) => format!(r#"{{"host":"{name}"{}{fields}"#, if fields == "}" { "" } else { "," }),
                None => format!(r#"{{"host":"{name}","value":{text}}}"#),
            },
            Self::Note(text) => {
                output::write_stderr(format_args!("{name}: {}", text.trim_start_matches("mcpwarden: ")));
                return Ok(());
            }
        };
        output::bytes(format!("{line}\n").as_bytes())
    }
}

pub struct Capture {
    label: Label,
    held: Vec<Printed>,
    /// While this many bytes more may be held, nothing is printed.
    room: usize,
}

/// What a command did on one host.
pub struct Report {
    pub label: Label,
    /// This is what has not been printed yet.
    pub held: Vec<Printed>,
    pub outcome: anyhow::Result<()>,
    was_tried: bool,
}

impl Capture {
    pub fn held(label: &Label) -> Self {
        Self { label: label.clone(), held: Vec::new(), room: MAX_HELD_BYTES }
    }

    pub fn live(label: &Label) -> Self {
        Self { room: 0, ..Self::held(label) }
    }

    pub async fn run(self, command: impl Future<Output = anyhow::Result<()>>) -> Report {
        let label = self.label.clone();
        let capture = Rc::new(RefCell::new(self));
        let outcome = CAPTURE.scope(capture.clone(), command).await;
        let held = std::mem::take(&mut capture.borrow_mut().held);
        Report { label, held, outcome, was_tried: true }
    }

    fn take(&mut self, printed: Printed) -> anyhow::Result<()> {
        // The first item is held however large it is, since it may be a document that must be wrapped whole.
        let size = if self.held.is_empty() { 0 } else { printed.text().len() };
        self.room = self.room.saturating_sub(size);
        self.held.push(printed);
        if self.room > 0 {
            return Ok(());
        }
        self.held.drain(..).try_for_each(|printed| printed.print(&self.label))
    }
}

/// Takes text that a command prints, and returns `None` if the command is not running for one of several hosts.
pub fn intercept(text: &str, kind: fn(String) -> Printed) -> Option<anyhow::Result<()>> {
    let take = |capture: &Rc<RefCell<Capture>>| {
        text.split('\n').try_for_each(|line| capture.borrow_mut().take(kind(line.to_owned())))
    };
    CAPTURE.try_with(take).ok()
}

impl Report {
    pub fn not_tried(label: &Label, failed: &Label) -> Self {
        let outcome = Err(anyhow::anyhow!("not tried, since {} failed", failed.name));
        Self { label: label.clone(), held: Vec::new(), outcome, was_tried: false }
    }

    pub fn has_failed(&self) -> bool {
        self.was_tried && self.outcome.is_err()
    }

    /// Gives the lines of its error, cleaned, since they may quote what the host sent.
    pub fn error_lines(&self) -> Vec<Text> {
        let Err(error) = &self.outcome else { return Vec::new() };
        format!("{error:#}").lines().map(Text::new).collect()
    }
}
