//! Tells which servers fetch the same package, and so would spoil each other's first start.

use std::path::Path;

use super::Launch;

/// These fetch the package that their first plain argument names.
const PACKAGE_RUNNERS: &[&str] = &["npx", "bunx", "pnpx", "uvx"];

/// Servers with an equal `Package` share a cache of packages, as far as their settings show.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Package(Vec<String>);

impl Launch {
    /// Gives `None` for a server that we run no process for.
    pub fn package(&self) -> Option<Package> {
        let command = self.command.as_ref()?;
        let is_runner = PACKAGE_RUNNERS.iter().any(|runner| Path::new(command).ends_with(runner));
        let words: Vec<_> = match self.args.iter().find(|word| !word.starts_with('-')) {
            Some(package) if is_runner => vec![command, package],
            _ => std::iter::once(command).chain(&self.args).chain(&self.cwd).collect(),
        };
        Some(Package(words.into_iter().cloned().collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn package(line: &str) -> Option<Package> {
        let mut words = line.split(' ').map(String::from);
        Launch { command: words.next(), args: words.collect(), ..Launch::default() }.package()
    }

    #[test]
    fn a_runner_is_known_by_its_package_and_any_other_program_by_its_whole_command() {
        assert_eq!(package("/usr/bin/npx -y files /a"), package("/usr/bin/npx --yes files /b"));
        assert_ne!(package("npx -y files"), package("npx -y memory"));
        assert_ne!(package("python server.py a"), package("python server.py b"));
    }
}
