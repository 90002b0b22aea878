//! The requests that an agent can make, and the era to which each belongs.

use serde::{Deserialize, Serialize};

use crate::wire::{Era, Field};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    CallTool,
    GetPrompt,
    ReadResource,
    Complete,
    List(ListKind),
    Initialize,
    Ping,
    SetLevel,
    Subscribe,
    Unsubscribe,
    Discover,
    Listen,
    GetTask,
    CancelTask,
    UpdateTask,
    TaskResult,
    ListTasks,
    Unknown,
}

const BOTH: Option<Era> = None;
const LEGACY: Option<Era> = Some(Era::Legacy);
const MODERN: Option<Era> = Some(Era::Modern);

const METHODS: [(&str, Method, Option<Era>); 20] = [
    ("tools/call", Method::CallTool, BOTH),
    ("prompts/get", Method::GetPrompt, BOTH),
    ("resources/read", Method::ReadResource, BOTH),
    ("completion/complete", Method::Complete, BOTH),
    ("tools/list", Method::List(ListKind::Tools), BOTH),
    ("prompts/list", Method::List(ListKind::Prompts), BOTH),
    ("resources/list", Method::List(ListKind::Resources), BOTH),
    ("resources/templates/list", Method::List(ListKind::Templates), BOTH),
    ("initialize", Method::Initialize, LEGACY),
    ("ping", Method::Ping, LEGACY),
    ("logging/setLevel", Method::SetLevel, LEGACY),
    ("resources/subscribe", Method::Subscribe, LEGACY),
    ("resources/unsubscribe", Method::Unsubscribe, LEGACY),
    ("server/discover", Method::Discover, MODERN),
    ("subscriptions/listen", Method::Listen, MODERN),
    ("tasks/get", Method::GetTask, BOTH),
    ("tasks/cancel", Method::CancelTask, BOTH),
    ("tasks/update", Method::UpdateTask, MODERN),
    ("tasks/result", Method::TaskResult, LEGACY),
    ("tasks/list", Method::ListTasks, LEGACY),
];

impl Method {
    /// Returns `None` for a method that only the other era has.
    pub fn named(name: &str, era: Era) -> Option<Self> {
        match METHODS.iter().find(|(known, ..)| *known == name) {
            Some(&(_, method, only)) => only.is_none_or(|only| only == era).then_some(method),
            None => Some(Self::Unknown),
        }
    }

    /// The name of an unknown method is empty.
    pub fn name(self) -> &'static str {
        METHODS.iter().find(|(_, method, _)| *method == self).map_or("", |(name, ..)| name)
    }

    /// Gives the field that says what the request is about, which modern HTTP repeats as `Mcp-Name`.
    pub fn subject(self) -> Option<Field> {
        match self {
            Self::CallTool | Self::GetPrompt => Some(Field::Name),
            Self::ReadResource => Some(Field::Uri),
            _ => self.follows_task().then_some(Field::TaskId),
        }
    }

    /// Tells whether a request is a call, which is sent on to one server and leaves a record. We serve the others.
    pub fn is_call(self) -> bool {
        self.may_ask() || self.follows_task() || matches!(self, Self::Complete | Self::Unknown)
    }

    pub fn follows_task(self) -> bool {
        matches!(self, Self::GetTask | Self::CancelTask | Self::UpdateTask | Self::TaskResult)
    }

    /// Tells whether a modern server may reply with `input_required`.
    pub fn may_ask(self) -> bool {
        matches!(self, Self::CallTool | Self::GetPrompt | Self::ReadResource)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ListKind {
    Tools,
    Prompts,
    Resources,
    Templates,
}

impl ListKind {
    pub const ALL: [Self; 4] = [Self::Tools, Self::Prompts, Self::Resources, Self::Templates];
    /// These lists have a change notification of their own. The one for resources covers templates too.
    pub const ANNOUNCED: [Self; 3] = [Self::Tools, Self::Prompts, Self::Resources];

    pub fn method(self) -> &'static str {
        Method::List(self).name()
    }

    /// Names the member of a result that holds the items.
    pub fn member(self) -> &'static str {
        ["tools", "prompts", "resources", "resourceTemplates"][self as usize]
    }

    /// Names the member that identifies an item.
    pub fn key(self) -> &'static str {
        ["name", "name", "uri", "uriTemplate"][self as usize]
    }

    pub fn capability(self) -> &'static str {
        ["tools", "prompts", "resources", "resources"][self as usize]
    }

    /// Names the member of a modern subscription's filter that asks for changes to this list.
    pub fn filter(self) -> &'static str {
        ["toolsListChanged", "promptsListChanged", "resourcesListChanged", "resourcesListChanged"][self as usize]
    }

    pub fn notification(self) -> &'static str {
        match self {
            Self::Tools => "notifications/tools/list_changed",
            Self::Prompts => "notifications/prompts/list_changed",
            Self::Resources | Self::Templates => "notifications/resources/list_changed",
        }
    }

    /// Tells whether the items are identified by a name rather than by a URI.
    pub fn is_named(self) -> bool {
        matches!(self, Self::Tools | Self::Prompts)
    }
}
