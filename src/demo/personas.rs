//! The parts that the demo's servers play.

pub struct Persona {
    pub name: &'static str,
    /// Memory that it really holds, so that the fleet has something to measure.
    pub mebibytes: usize,
    /// Each tool's name, and about how many milliseconds it takes.
    pub tools: &'static [(&'static str, u64)],
    /// What it writes to stderr when it has a fault.
    pub complaint: &'static str,
}

pub const PERSONAS: &[Persona] = &[
    Persona {
        name: "browser",
        mebibytes: 48,
        tools: &[("navigate", 1800), ("click", 250), ("take_screenshot", 900), ("wait_for", 6000)],
        complaint: "the page crashed",
    },
    Persona {
        name: "files",
        mebibytes: 8,
        tools: &[("read_file", 4), ("list_directory", 9), ("search_files", 120)],
        complaint: "too many open files",
    },
    Persona {
        name: "github",
        mebibytes: 18,
        tools: &[("get_pull_request", 180), ("list_issues", 320), ("search_code", 750), ("create_comment", 260)],
        complaint: "401 Bad credentials: the token has expired",
    },
    Persona {
        name: "memory",
        mebibytes: 6,
        tools: &[("recall", 15), ("remember", 25)],
        complaint: "the graph is locked",
    },
    Persona {
        name: "postgres",
        mebibytes: 14,
        tools: &[("run_query", 220), ("explain_query", 90), ("list_tables", 60)],
        complaint: "could not connect to db-primary:5432: connection timed out",
    },
    Persona {
        name: "search",
        mebibytes: 22,
        tools: &[("web_search", 420), ("fetch_page", 300)],
        complaint: "waiting for the lock on the index",
    },
    Persona {
        name: "sentry",
        mebibytes: 10,
        tools: &[("list_alerts", 140), ("get_trace", 210)],
        complaint: "the project was not found",
    },
    Persona {
        name: "slack",
        mebibytes: 12,
        tools: &[("post_message", 110), ("read_channel", 160)],
        complaint: "SLACK_BOT_TOKEN is not set",
    },
];

pub fn named(name: &str) -> Option<&'static Persona> {
    PERSONAS.iter().find(|persona| persona.name == name)
}
