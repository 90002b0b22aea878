//! Lists the clients whose configs we read: where they keep them, and which keys and variables they use.

use std::time::Duration;

use super::clients::Root::*;
use super::clients::{Client, Unset};
use super::syntax::Syntax;
use super::variables::VariableSyntax::*;

const MILLISECOND: Duration = Duration::from_millis(1);
/// This is Claude Code's default. It is also used for a client that puts no limit on a call.
const NO_CALL_LIMIT: Duration = Duration::from_secs(28 * 3600);

const DEFAULTS: Client = Client {
    id: "",
    name: "",
    included_in: None,
    syntax: Syntax::Json,
    files: &[],
    sections: &[&["mcpServers"]],
    distinctive_keys: &[],
    variables: &[],
    unset: Unset::Empty,
    passes_environment: false,
    env_key: "env",
    blocked_variables: &[],
    timeout_unit: Duration::from_secs(1),
    call_timeout: Duration::from_secs(60),
};

/// If a file's name and keys fit several clients, the first of them is taken.
pub static CLIENTS: &[Client] = &[
    Client {
        id: "claude-code",
        name: "Claude Code",
        files: &[(Home, ".claude.json"), (Variable("CLAUDE_CONFIG_DIR"), ".claude.json"), (Project, ".mcp.json")],
        sections: &[&["mcpServers"], &["projects", "*", "mcpServers"]],
        variables: &[Braced, EnvPrefixed, Editor],
        unset: Unset::Kept,
        passes_environment: true,
        timeout_unit: MILLISECOND,
        call_timeout: NO_CALL_LIMIT,
        ..DEFAULTS
    },
    Client {
        id: "claude-desktop",
        name: "Claude Desktop",
        files: &[(Settings, "Claude/claude_desktop_config.json")],
        timeout_unit: MILLISECOND,
        ..DEFAULTS
    },
    Client {
        id: "cursor",
        name: "Cursor",
        files: &[(Home, ".cursor/mcp.json"), (Project, ".cursor/mcp.json")],
        variables: &[EnvPrefixed, Editor],
        timeout_unit: MILLISECOND,
        ..DEFAULTS
    },
    Client {
        id: "vscode",
        name: "VS Code",
        files: &[
            (Settings, "Code/User/mcp.json"),
            (Settings, "Code/User/settings.json"),
            (Settings, "Code - Insiders/User/mcp.json"),
            (Settings, "VSCodium/User/mcp.json"),
            (Home, ".vscode-server/data/User/mcp.json"),
            (Project, ".vscode/mcp.json"),
            (Project, ".vscode/settings.json"),
        ],
        sections: &[&["servers"], &["mcp", "servers"]],
        variables: &[EnvPrefixed, Editor],
        timeout_unit: MILLISECOND,
        call_timeout: NO_CALL_LIMIT,
        ..DEFAULTS
    },
    Client {
        id: "copilot",
        name: "VS Code and Copilot CLI",
        included_in: Some("vscode"),
        files: &[(Home, ".copilot/mcp-config.json"), (Variable("COPILOT_HOME"), "mcp-config.json")],
        variables: &[Braced],
        unset: Unset::Kept,
        timeout_unit: MILLISECOND,
        call_timeout: NO_CALL_LIMIT,
        ..DEFAULTS
    },
    Client {
        id: "windsurf",
        name: "Windsurf",
        files: &[(Home, ".codeium/windsurf/mcp_config.json")],
        distinctive_keys: &["serverUrl"],
        variables: &[EnvPrefixed, File],
        ..DEFAULTS
    },
    Client {
        id: "devin",
        name: "Devin Desktop",
        included_in: Some("windsurf"),
        files: &[
            (Settings, "devin/mcp_config.json"),
            (Settings, "devin/config.json"),
            (Project, ".devin/mcp_config.json"),
            (Project, ".devin/mcp_config.local.json"),
            (Project, ".devin/config.json"),
            (Project, ".devin/config.local.json"),
        ],
        variables: &[EnvPrefixed, File],
        ..DEFAULTS
    },
    Client {
        id: "gemini",
        name: "Gemini CLI",
        files: &[(Home, ".gemini/settings.json"), (Project, ".gemini/settings.json")],
        distinctive_keys: &["httpUrl", "trust", "includeTools", "excludeTools"],
        variables: &[Braced, Bare],
        unset: Unset::EmptyInTables,
        blocked_variables: BLOCKED_BY_GEMINI,
        timeout_unit: MILLISECOND,
        call_timeout: Duration::from_secs(600),
        ..DEFAULTS
    },
    Client {
        id: "codex",
        name: "Codex",
        syntax: Syntax::Toml,
        files: &[
            (Home, ".codex/config.toml"),
            (Variable("CODEX_HOME"), "config.toml"),
            (Project, ".codex/config.toml"),
        ],
        sections: &[&["mcp_servers"]],
        call_timeout: Duration::from_secs(300),
        ..DEFAULTS
    },
    Client {
        id: "hermes",
        name: "Hermes",
        syntax: Syntax::Yaml,
        files: &[(Home, ".hermes/config.yaml"), (Variable("HERMES_HOME"), "config.yaml")],
        sections: &[&["mcp_servers"]],
        variables: &[Braced, EnvPrefixed, Editor],
        unset: Unset::Kept,
        call_timeout: Duration::from_secs(300),
        ..DEFAULTS
    },
    Client {
        id: "zed",
        name: "Zed",
        files: &[(Settings, "zed/settings.json"), (Project, ".zed/settings.json")],
        sections: &[&["context_servers"]],
        ..DEFAULTS
    },
    Client {
        id: "opencode",
        name: "opencode",
        files: &[
            (Settings, "opencode/opencode.json"),
            (Settings, "opencode/opencode.jsonc"),
            (Settings, "opencode/config.json"),
            (Home, ".opencode/opencode.json"),
            (Home, ".opencode/opencode.jsonc"),
            (Variable("OPENCODE_CONFIG_DIR"), "opencode.json"),
            (Variable("OPENCODE_CONFIG_DIR"), "opencode.jsonc"),
            (Project, ".opencode/opencode.json"),
            (Project, ".opencode/opencode.jsonc"),
            (Project, "opencode.json"),
            (Project, "opencode.jsonc"),
        ],
        sections: &[&["mcp"], &["mcp", "servers"]],
        variables: &[WithoutDollar],
        passes_environment: true,
        env_key: "environment",
        timeout_unit: MILLISECOND,
        ..DEFAULTS
    },
    Client {
        id: "cline",
        name: "Cline",
        files: &[
            (Settings, "Code/User/globalStorage/saoudrizwan.claude-dev/settings/cline_mcp_settings.json"),
            (Settings, "Cursor/User/globalStorage/saoudrizwan.claude-dev/settings/cline_mcp_settings.json"),
            (Home, ".vscode-server/data/User/globalStorage/saoudrizwan.claude-dev/settings/cline_mcp_settings.json"),
            (Home, ".cline/data/settings/cline_mcp_settings.json"),
        ],
        distinctive_keys: &["transportType", "autoApprove"],
        variables: &[EnvPrefixed],
        unset: Unset::Kept,
        ..DEFAULTS
    },
];

/// Gemini CLI does not let an entry set these, since they make a program load other code.
const BLOCKED_BY_GEMINI: &[&str] = &[
    "NODE_OPTIONS",
    "NODE_CLI_FLAGS",
    "_FORCE_NODE_OPTIONS",
    "NODE_PATH",
    "ELECTRON_RUN_AS_NODE",
    "PYTHONPATH",
    "PYTHONSTARTUP",
    "RUBYOPT",
    "RUBYLIB",
    "PERL5OPT",
    "PERL5LIB",
    "PERL5DB",
    "LD_PRELOAD",
    "LD_AUDIT",
    "LD_DEBUG",
    "LD_PROFILE",
    "LD_LIBRARY_PATH",
    "BASH_ENV",
    "ENV",
    "JAVA_TOOL_OPTIONS",
    "_JAVA_OPTIONS",
    "CLASSPATH",
    "DOTNET_STARTUP_HOOKS",
    "CORECLR_PROFILER_PATH",
    "CORECLR_ENABLE_PROFILING",
];
