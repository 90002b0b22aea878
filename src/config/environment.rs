//! Builds a server's environment from its layers.

use super::entry::Entry;
use super::launch::prefixed_with;
use super::shape::Scalar;
use super::template::Expander;
use super::values::Choice;
use super::{Environment, Launch, Place, secrets};
use crate::model::{AgentEnvironment, Variables};

/// Every server inherits these variables from our environment. A `*` stands for any ending.
const PASSED_ON: &[&str] = &[
    "PATH",
    "HOME",
    "USER",
    "SHELL",
    "LANG",
    "LANGUAGE",
    "LC_*",
    "TZ",
    "XDG_*",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
    "http_proxy",
    "https_proxy",
    "all_proxy",
    "no_proxy",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
];
/// These describe our own process, and would mislead a child even under `inherit_env`.
const NEVER_PASSED_ON: &[&str] = &["PWD", "NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC", "LISTEN_PID", "LISTEN_FD*"];

pub fn is_passed_on(variable: &str) -> bool {
    secrets::is_listed(variable, PASSED_ON)
}

/// Reads the key `environment`, which some clients' files use for what we call `env`.
pub struct WhoseEnvironment;

impl Scalar for WhoseEnvironment {
    type Value = Environment;

    fn parse(entry: &Entry) -> Result<Environment, String> {
        let hint = if entry.item().is_table_like() { "; did you mean `env`?" } else { "" };
        Choice::parse(entry).map_err(|problem| problem + hint)
    }

    fn show(environment: &Environment) -> String {
        Choice::show(environment)
    }
}

/// `[defaults] env` has been merged into a server's own, but an agent's variables lie between the two.
pub fn note_default_variables(launch: &mut Launch, server: &Entry) {
    if launch.environment == Environment::Agent {
        launch.default_env = launch.env.keys().filter(|name| server.find(&["env", name]).is_none()).cloned().collect();
    }
}

impl Launch {
    /// Gives the agent's environment, if a start in this place is made from it and not from ours.
    pub fn agent_environment<'a>(&self, place: &'a Place) -> Option<&'a AgentEnvironment> {
        match self.environment {
            Environment::Agent => place.environment.as_deref(),
            Environment::Supervisor => None,
        }
    }

    /// From the bottom, the layers are what is inherited, the `env_file`, `env`, and what the agent passed by name.
    pub(super) fn child_environment(&self, expander: &mut Expander) -> Result<Variables, String> {
        let mut env = self.inherited(expander.agent)?;
        env.extend(expander.variables.iter().map(|(name, value)| (name.into(), value.into())));
        let passed: Vec<_> = expander.agent.into_iter().flat_map(AgentEnvironment::passed).collect();
        for (name, template) in &self.env {
            let is_default = expander.agent.is_some() && self.default_env.contains(name);
            let is_hidden_default = is_default && env.contains_key(std::ffi::OsStr::new(name));
            // A value that is not used is not expanded, since it may name a variable that this agent lacks.
            let is_hidden = is_hidden_default || passed.iter().any(|(passed, _)| passed == name);
            if !is_hidden && !expander.is_absent(template) {
                let value = expander.expand(template).map_err(prefixed_with(&format!("env.{name}")))?;
                env.insert(name.into(), value.into());
            }
        }
        env.extend(passed.into_iter().map(|(name, value)| (name.into(), value.into())));
        for (name, value) in &env {
            expander.secrets.extend(secrets::in_named_value(&name.to_string_lossy(), &value.to_string_lossy()));
        }
        Ok(env)
    }

    fn inherited(&self, agent: Option<&AgentEnvironment>) -> Result<Variables, String> {
        let Some(agent) = agent else {
            let passes =
                |name: &str| is_passed_on(name) || self.inherit_env && !secrets::is_listed(name, NEVER_PASSED_ON);
            return Ok(std::env::vars_os().filter(|(name, _)| passes(&name.to_string_lossy())).collect());
        };
        let mut variables = agent.variables()?.clone();
        if self.cwd.is_some() {
            variables.remove(std::ffi::OsStr::new("PWD"));
        }
        Ok(variables)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::sync::Arc;

    use super::*;
    use crate::config::{Program, Resolved, inspect_text};

    const CONFIG: &str = r#"
        defaults.env = { A = "default", B = "default", C = "default", D = "default" }
        [servers.it]
        command = "server"
        args = ["${B}", "${C}", "${E}", "${CARGO_PKG_NAME:-unset}"]
        scope = "client"
        environment = "agent"
        env_file = "it.env"
        env = { D = "own", E = "${NOT_SET}", F = "own" }
    "#;

    fn resolve(config: &str, variables: &[(&str, &str)], passed: &[&str]) -> Result<Resolved, String> {
        let folder = tempfile::tempdir().unwrap();
        let env_file = folder.path().join("it.env");
        std::fs::write(&env_file, "C=file\nD=file\nE=file\n").unwrap();
        std::fs::set_permissions(&env_file, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
        let config = inspect_text(config, &folder.path().join("config.toml")).unwrap();
        let variables = variables.iter().map(|(name, value)| (name.into(), value.into()));
        let environment = AgentEnvironment::new(variables, passed.iter().map(ToString::to_string).collect());
        config.servers["it"].launch.resolve(&Place { environment: Some(Arc::new(environment)), ..Place::default() })
    }

    #[test]
    fn each_layer_hides_those_below_it_and_nothing_comes_from_the_supervisor() {
        let agent = ["B", "C", "D", "E"].map(|name| (name, "agent"));
        let Program { env, args, .. } = resolve(CONFIG, &agent, &["E", "F"]).unwrap().program.unwrap();
        let expected = [("A", "default"), ("B", "agent"), ("C", "file"), ("D", "own"), ("E", "agent"), ("F", "own")];
        assert_eq!(env, expected.map(|(name, value)| (name.into(), value.into())).into());
        assert_eq!(args, ["agent", "file", "agent", "unset"]);
    }

    #[test]
    fn a_variable_that_the_agent_lacks_is_named_with_where_to_set_it() {
        let problem = resolve(CONFIG, &[("B", "agent")], &[]).unwrap_err();
        assert!(problem.contains("NOT_SET is not set in its agent's environment"), "{problem}");
    }

    #[test]
    fn an_agents_secrets_are_redacted_and_its_folders_are_not() {
        let config = "[servers.it]\ncommand = 'server'\nargs = ['${PROJECT}']\nenvironment = 'agent'";
        let agent = [("PROJECT", "/usr"), ("API_TOKEN", "pistachio"), ("EDITOR", "emacs")];
        assert_eq!(resolve(config, &agent, &[]).unwrap().secrets, ["pistachio"]);
    }

    #[test]
    fn a_server_that_does_not_ask_for_it_gets_nothing_of_its_agents_environment() {
        let program = resolve("[servers.it]\ncommand = 'server'", &[("B", "agent")], &["B"]).unwrap().program.unwrap();
        assert!(!program.env.contains_key(std::ffi::OsStr::new("B")));
    }

    #[test]
    fn a_table_under_environment_is_pointed_to_env() {
        let mistake = inspect_text("[servers.it]\ncommand = 'server'\nenvironment = { A = 1 }", Path::new("c.toml"));
        assert!(mistake.unwrap_err().to_string().contains("did you mean `env`?"));
    }
}
