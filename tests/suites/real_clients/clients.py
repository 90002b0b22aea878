"""How each client is configured and run.

Every client gets the same four servers, written as its own users would write them:

- `journal` is a witness on stdio. It takes a token and an unset variable from the shell.
- `hosted` is a witness over HTTP, with that token in a header.
- `folders` is the real server-filesystem. It is given the whole home, which a client's roots then narrow.
- `paused` is switched off.
"""

import json
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lab import CACHE, NODE_BIN, Json, toml

PROMPT = "Use your tools."
MADE_UP_KEY = "made-up-key"
MACHINE = {"x86_64": "x64", "aarch64": "arm64"}[platform.machine()]
FILESYSTEM = str(NODE_BIN / "mcp-server-filesystem")


@dataclass
class Setting:
    home: Path
    projects: list[Path]
    model_url: str
    hosted_url: str

    def witness(self, name: str, *args: str) -> Json:
        script = Path(__file__).with_name("witness.py")
        return {"command": sys.executable, "args": [str(script), str(self.home / f"{name}.jsonl"), *args]}

    def folders(self) -> Json:
        return {"command": FILESYSTEM, "args": [str(self.home)]}

    def write(self, name: str, content: str | Json) -> None:
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content, indent=2))


@dataclass
class Invocation:
    argv: list[str]
    variables: dict[str, str]
    # These variables differ between any two sessions of the client, so they are not compared.
    session_variables: tuple[str, ...] = ()


def installed(client: str, path: str) -> str:
    return str(CACHE / "clients" / client / "node_modules" / path)


def claude_code(setting: Setting) -> Invocation:
    journal = setting.witness("journal", "${CLAUDE_PROJECT_DIR:-.}", "--token=${NOTES_TOKEN}", "${NOT_SET}")
    journal["env"] = {"TOKEN": "${NOTES_TOKEN}", "PORT": "8080", "EXTRA": "${NOT_SET:-none}", "RAW": "${NOT_SET}"}
    headers = {"Authorization": "Bearer ${NOTES_TOKEN}", "X-Optional": "a${NOT_SET}b"}
    servers = {
        "journal": journal,
        "hosted": {"type": "http", "url": setting.hosted_url, "headers": headers},
        "folders": setting.folders(),
    }
    paused = {"mcpServers": {"paused": setting.witness("paused")}, "disabledMcpServers": ["paused"]}
    choices = {"hasTrustDialogAccepted": True, **paused}
    projects = {str(project): choices for project in setting.projects}
    setting.write(".claude.json", {"hasCompletedOnboarding": True, "mcpServers": servers, "projects": projects})
    program = installed("claude-code", f"@anthropic-ai/claude-code-linux-{MACHINE}/claude")
    return Invocation(
        [program, "--print", PROMPT, "--allowedTools", "mcp__journal,mcp__hosted,mcp__folders"],
        {
            "ANTHROPIC_BASE_URL": setting.model_url,
            "ANTHROPIC_API_KEY": MADE_UP_KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            # With these two, the model is offered every server's tools in its first turn.
            "ENABLE_TOOL_SEARCH": "false",
            "MCP_CONNECTION_NONBLOCKING": "0",
            "CLAUDE_CODE_TMPDIR": str(setting.home),
        },
        (
            "CLAUDE_CODE_CHILD_NOTES_DIR",
            "CLAUDE_CODE_LAUNCHED_BY_SESSION_IDS",
            "CLAUDE_CODE_MESSAGING_SOCKET",
            "CLAUDE_CODE_MESSAGING_TOKEN",
            "CLAUDE_CODE_SESSION_ID",
        ),
    )


def codex(setting: Setting) -> Invocation:
    forwarded = ["NOTES_TOKEN", "NOT_SET", {"name": "REGION", "source": "local"}]
    servers = {
        "journal": {**setting.witness("journal", "${NOTES_TOKEN}"), "env": {"PORT": "8080"}, "env_vars": forwarded},
        "hosted": {
            "url": setting.hosted_url,
            "bearer_token_env_var": "NOTES_TOKEN",
            "env_http_headers": {"X-Optional": "NOT_SET"},
        },
        "folders": setting.folders(),
        "paused": {**setting.witness("paused"), "enabled": False},
    }
    provider = {"name": "mock", "base_url": f"{setting.model_url}/v1", "env_key": "MOCK_KEY"}
    lines = ['model = "mock"', 'model_provider = "mock"', f"model_providers.mock = {toml(provider)}"]
    for name, entry in servers.items():
        # A server that is not required may miss the model's first turn.
        keys = {**entry, "required": name != "paused", "default_tools_approval_mode": "approve"}
        lines += ["", f"[mcp_servers.{name}]", *(f"{key} = {toml_value(value)}" for key, value in keys.items())]
    setting.write(".codex/config.toml", "\n".join(lines) + "\n")
    program = installed("codex", ".bin/codex")
    return Invocation([program, "exec", "--skip-git-repo-check", PROMPT], {"MOCK_KEY": MADE_UP_KEY})


def toml_value(value: object) -> str:
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else toml(value)


def gemini(setting: Setting) -> Invocation:
    journal = setting.witness("journal", "--token=$NOTES_TOKEN", "$NOT_SET", "${FILED_SECRET}")
    journal["env"] = {"TOKEN": "$NOTES_TOKEN", "PORT": "8080", "PACKAGES": "core,$NOT_SET", "PYTHONPATH": "/nowhere"}
    headers = {"Authorization": "Bearer $NOTES_TOKEN", "X-Optional": "a${NOT_SET}b"}
    servers = {
        "journal": journal,
        "hosted": {"httpUrl": setting.hosted_url, "headers": headers},
        "folders": setting.folders(),
        "paused": setting.witness("paused"),
    }
    settings = {
        "mcpServers": servers,
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "privacy": {"usageStatisticsEnabled": False},
        "general": {"enableAutoUpdate": False},
    }
    setting.write(".gemini/settings.json", settings)
    setting.write(".gemini/trustedFolders.json", {str(setting.home): "TRUST_FOLDER"})
    setting.write(".gemini/mcp-server-enablement.json", {"paused": {"enabled": False}})
    setting.write(".gemini/.env", "FILED_SECRET=from the client's own file\n")
    return Invocation(
        [installed("gemini", ".bin/gemini"), "--yolo", "--model", "gemini-2.5-flash", "--prompt", PROMPT],
        {"GOOGLE_GEMINI_BASE_URL": setting.model_url, "GEMINI_API_KEY": MADE_UP_KEY},
    )


def opencode(setting: Setting) -> Invocation:
    def local(entry: Json, **keys: object) -> Json:
        return {"type": "local", "command": [entry["command"], *entry["args"]], **keys}

    journal = setting.witness("journal", "--token={env:NOTES_TOKEN}", "{env:NOT_SET}")
    environment = {"TOKEN": "{env:NOTES_TOKEN}", "PORT": "8080", "PACKAGES": "core,{env:NOT_SET}"}
    headers = {"Authorization": "Bearer {env:NOTES_TOKEN}", "X-Optional": "a{env:NOT_SET}b"}
    # Two servers are in the first layout, and two in the newer one under `servers`.
    servers = {
        "folders": local(setting.folders()),
        "hosted": {"type": "remote", "url": setting.hosted_url, "headers": headers, "oauth": False},
        "servers": {
            "journal": local(journal, environment=environment, cwd="notes"),
            "paused": local(setting.witness("paused"), disabled=True),
        },
    }
    provider = {"options": {"baseURL": f"{setting.model_url}/v1", "apiKey": MADE_UP_KEY}, "models": {"mock": {}}}
    config = {"model": "anthropic/mock", "provider": {"anthropic": provider}, "autoupdate": False, "mcp": servers}
    setting.write(".config/opencode/opencode.json", config)
    program = installed("opencode", f"opencode-linux-{MACHINE}/bin/opencode")
    offline = {"OPENCODE_DISABLE_MODELS_FETCH": "1", "npm_config_offline": "true"}
    return Invocation([program, "run", PROMPT], offline, ("OPENCODE_PID", "npm_config_user_agent"))


# Each function writes its client's config, and says how to run one session.
CLIENTS: dict[str, Callable[[Setting], Invocation]] = {
    "claude-code": claude_code,
    "codex": codex,
    "gemini": gemini,
    "opencode": opencode,
}
