//! Describes the servers that the demo imitates.

pub struct ServerProfile {
    pub name: &'static str,
    /// The server really holds this much memory, so that the fleet has something to measure.
    pub mebibytes: usize,
    /// Each tool has a name, and takes about this many milliseconds.
    pub tools: &'static [(&'static str, u64)],
    /// The server writes this to stderr when it has a fault.
    pub error_message: &'static str,
}

pub const PROFILES: &[ServerProfile] = &[
    ServerProfile {
        name: "browser",
        mebibytes: 48,
        tools: &[("navigate", 1800), ("click", 250), ("take_screenshot", 900), ("wait_for", 6000)],
        error_message: "the page crashed",
    },
    ServerProfile {
        name: "files",
        mebibytes: 8,
        tools: &[("read_file", 4), ("list_directory", 9), ("search_files", 120)],
        error_message: "too many open files",
    },
    ServerProfile {
        name: "github",
        mebibytes: 18,
        tools: &[("get_pull_request", 180), ("list_issues", 320), ("search_code", 750), ("create_comment", 260)],
        error_message: "401 Bad credentials: the token has expired",
    },
    ServerProfile {
        name: "memory",
        mebibytes: 6,
        tools: &[("recall", 15), ("remember", 25)],
        error_message: "the graph is locked",
    },
    ServerProfile {
        name: "postgres",
        mebibytes: 14,
        tools: &[("run_query", 220), ("explain_query", 90), ("list_tables", 60)],
        error_message: "could not connect to db-primary:5432: connection timed out",
    },
    ServerProfile {
        name: "search",
        mebibytes: 22,
        tools: &[("web_search", 420), ("fetch_page", 300)],
        error_message: "waiting for the lock on the index",
    },
    ServerProfile {
        name: "sentry",
        mebibytes: 10,
        tools: &[("list_alerts", 140), ("get_trace", 210)],
        error_message: "the project was not found",
    },
    ServerProfile {
        name: "slack",
        mebibytes: 12,
        tools: &[("post_message", 110), ("read_channel", 160)],
        error_message: "SLACK_BOT_TOKEN is not set",
    },
];

pub fn named(name: &str) -> Option<&'static ServerProfile> {
    PROFILES.iter().find(|profile| profile.name == name)
}
