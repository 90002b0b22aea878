//! Lists every key of the config file, with the kind of value that it holds.

use super::agents::{AgentLimits, AgentTables, CallRate};
use super::canary::ToolArguments;
use super::environment::WhoseEnvironment;
use super::hosts::{Host, SshDestination, Verbatim};
use super::nearest::nearest;
use super::settings::*;
use super::shape::{Key, Keyed, Map, Optional, OptionalSection, Section, Shape, names};
use super::values::*;
use crate::model::ErrorTextMode;

/// A key has the same name as its field. `key in part` says that the field is `section.part.key`.
macro_rules! keys {
    ($($field:ident $(in $part:ident)?: $shape:ty,)+) => {
        &[$(Key {
            name: stringify!($field),
            read: |section, entry| <$shape as Shape>::read(&mut section$(.$part)?.$field, entry),
            list: |section, key, settings| <$shape as Shape>::list(&section$(.$part)?.$field, key, settings),
        }),+]
    };
}

impl Keyed for Config {
    const KEYS: &[Key<Self>] = keys! {
        gateway: Section<Gateway>,
        control: Section<Control>,
        fleet: Section<Fleet>,
        alerts: Section<Alerts>,
        telemetry: Section<Telemetry>,
        history: Section<History>,
        agents: AgentTables,
    };
    const OTHER_KEYS: &[&str] = &["version", "defaults", "servers", "hosts"];
}

impl Keyed for Gateway {
    const KEYS: &[Key<Self>] = keys! {
        listen: Optional<Address>,
        token: Optional<Hidden>,
        max_message: MessageSize,
        workspace_roots: Folders,
        autostart: Flag,
        socket: Optional<HostPath>,
        users: Optional<GroupName>,
    };
}

impl Keyed for Control {
    const KEYS: &[Key<Self>] = keys! {
        socket: Optional<HostPath>,
        operators: Optional<GroupName>,
        viewers: Optional<GroupName>,
    };
}

impl Keyed for Fleet {
    const KEYS: &[Key<Self>] = keys! {
        max_memory: Budget,
        server_memory: Memory,
        max_servers: Cap,
        queue_timeout: Wait,
    };
}

impl Keyed for Alerts {
    const KEYS: &[Key<Self>] = keys! {
        webhook: Optional<Hidden>,
        format: Choice<AlertFormat>,
        command: Optional<Arguments>,
    };
}

impl Keyed for Host {
    const KEYS: &[Key<Self>] = keys! {
        ssh: Optional<SshDestination>,
        remote_command: Optional<Verbatim>,
        command: Optional<Arguments>,
        state_dir: Optional<Verbatim>,
        socket: Optional<Verbatim>,
    };
}

impl Keyed for History {
    const KEYS: &[Key<Self>] = keys! {
        keep: Period,
        max_size: HistorySize,
    };
}

impl Keyed for AgentLimits {
    const KEYS: &[Key<Self>] = keys! {
        max_in_flight: Optional<Count<usize>>,
        rate: Optional<CallRate>,
        stop_loops: Flag,
    };
}

impl Keyed for Telemetry {
    const KEYS: &[Key<Self>] = keys! {
        otlp: Optional<Hidden>,
        headers: Map<Header>,
    };
}

impl Keyed for Server {
    const KEYS: &[Key<Self>] = keys! {
        command in launch: Optional<Command>,
        args in launch: Arguments,
        env in launch: Map<Variable>,
        env_file in launch: Optional<Template>,
        cwd in launch: Optional<Template>,
        inherit_env in launch: Flag,
        environment in launch: WhoseEnvironment,
        url in launch: Optional<Location>,
        headers in launch: Map<Header>,
        proxy in launch: Optional<ProxyAddress>,
        ca_file in launch: Optional<Template>,
        client_cert in launch: Optional<Template>,
        transport in launch: Choice<Transport>,
        protocol in launch: Choice<Protocol>,
        enabled: Flag,
        start: Choice<Start>,
        scope: Choice<Scope>,
        rollout: Choice<Rollout>,
        pinned: Flag,
        memory: Optional<Memory>,
        memory_limit: Optional<Memory>,
        allow_tools: Optional<Globs>,
        deny_tools: Optional<Globs>,
        call_timeout: Period,
        max_call_time: Period,
        max_in_flight: Count<usize>,
        start_timeout: Period,
        stop_grace: Wait,
        idle_timeout: Idle,
        breaker: Section<Breaker>,
        keepalive: Section<Keepalive>,
        restart: Section<Restart>,
        health: Section<HealthRules>,
        error_text: Choice<ErrorTextMode>,
        canary: OptionalSection<Canary>,
        tools: Map<Section<Tool>>,
    };
}

impl Keyed for HealthRules {
    const KEYS: &[Key<Self>] = keys! {
        window: Period,
        min_errors: Count<u32>,
        error_rate: Rate,
        slow_factor: Factor,
        max_wait: Period,
    };
}

impl Keyed for Canary {
    const KEYS: &[Key<Self>] = keys! {
        tool: Literal,
        arguments: ToolArguments,
        expect: Optional<Literal>,
        interval: Period,
    };
}

impl Keyed for Breaker {
    const KEYS: &[Key<Self>] = keys! {
        per: Choice<BreakerPer>,
        failures: Count<u32>,
        window: Period,
        window_failures: Count<u32>,
        failure_rate: Rate,
        cooldown: Period,
        half_open_calls: Count<u32>,
        count_tool_errors: Flag,
    };
}

impl Keyed for Keepalive {
    const KEYS: &[Key<Self>] = keys! {
        interval: Period,
        timeout: Period,
        misses: Count<u32>,
        method: Choice<ProbeMethod>,
    };
}

impl Keyed for Restart {
    const KEYS: &[Key<Self>] = keys! {
        attempts: Count<u32>,
        backoff: Period,
        max_backoff: Period,
        stable_after: Wait,
    };
}

impl Keyed for Tool {
    const KEYS: &[Key<Self>] = keys! {
        call_timeout: Optional<Period>,
        max_call_time: Optional<Period>,
    };
}

macro_rules! words {
    ($($choice:ident { $($variant:ident = $word:literal),+ })+) => {
        $(impl Words for $choice {
            const WORDS: &[(&str, Self)] = &[$(($word, Self::$variant)),+];
        })+
    };
}

words! {
    Transport { Auto = "auto", Http = "http", Sse = "sse" }
    Protocol { Auto = "auto", Legacy = "legacy", Modern = "modern" }
    Environment { Supervisor = "supervisor", Agent = "agent" }
    Start { Eager = "eager", Lazy = "lazy" }
    Scope { Shared = "shared", Workspace = "workspace", Client = "client" }
    Rollout { Replace = "replace", Overlap = "overlap" }
    BreakerPer { Server = "server", Tool = "tool" }
    ErrorTextMode { Shown = "shown", Kept = "kept", Off = "off" }
    AlertFormat { Json = "json", Slack = "slack", Discord = "discord", Alertmanager = "alertmanager" }
    ProbeMethod { Auto = "auto", ToolsList = "tools/list" }
}

/// Each pair is a key as clients' configs name it, and our name for the same thing.
const SYNONYMS: &[(&str, &str)] = &[
    ("mcpServers", "servers"),
    ("mcp_servers", "servers"),
    ("disabled", "enabled"),
    ("timeout", "call_timeout"),
    ("type", "transport"),
    ("port", "listen"),
];

/// Suggests what to do about a key that is not among those `known` in its table.
pub fn advice(typed: &str, known: &[&str]) -> String {
    let sections = [
        ("at the top of the file", names::<Config>()),
        ("under [gateway]", names::<Gateway>()),
        ("under [control]", names::<Control>()),
        ("under [fleet]", names::<Fleet>()),
        ("under [servers.NAME] or [defaults]", names::<Server>()),
        ("under [alerts]", names::<Alerts>()),
        ("under [telemetry]", names::<Telemetry>()),
        ("under [history]", names::<History>()),
        ("under [agents.NAME]", names::<AgentLimits>()),
        ("under [hosts.NAME]", names::<Host>()),
        ("in a server's `breaker` table", names::<Breaker>()),
        ("in a server's `keepalive` table", names::<Keepalive>()),
        ("in a server's `restart` table", names::<Restart>()),
        ("in a server's `health` table", names::<HealthRules>()),
        ("in a server's `canary` table", names::<Canary>()),
    ];
    let synonym = SYNONYMS.iter().find(|(theirs, ours)| *theirs == typed && known.contains(ours)).map(|pair| pair.1);
    let section = sections.iter().find(|(_, names)| synonym.is_none() && names.contains(&typed));
    match (section, synonym.or_else(|| nearest(typed, known.iter().copied()))) {
        (Some((section, _)), _) => format!("it belongs {section}"),
        (None, Some("enabled")) if typed == "disabled" => "did you mean `enabled = false`?".into(),
        (None, Some(meant)) => format!("did you mean `{meant}`?"),
        (None, None) => format!("the keys here are {}", known.join(", ")),
    }
}
