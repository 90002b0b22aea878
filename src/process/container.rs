//! Tracks and removes the container of a `docker run` or `podman run`, which is no descendant of its client and
//! outlives it.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::command::Output;
use super::scan::{self, Identity};
use super::{Processes, Spec, TreeId, cidfile_folder};

const RUNTIMES: &[&str] = &["docker", "podman", "podman-remote"];
/// These options of the runtimes come before `run` and take no value.
const SWITCHES: &[&str] =
    &["-D", "--debug", "--tls", "--tlsverify", "-r", "--remote", "--syslog", "--noout", "--transient-store"];
const REMOVED_ALREADY: &[&str] = &["no such container", "already in progress"];
const COMMAND_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Each inspection waits twice as long as the last, for about a minute in all.
const INSPECTIONS: u32 = 8;

#[derive(Clone, Debug)]
pub struct Container {
    /// The first four fields say how the client was run, so that our own commands reach the same daemon and storage.
    pub(super) runtime: OsString,
    pub(super) options: Vec<String>,
    pub(super) env: Vec<(OsString, OsString)>,
    pub(super) cwd: Option<OsString>,
    /// This folder is private, and holds our `--cidfile`.
    pub(super) folder: OsString,
    /// This is a `--cidfile` in the server's own arguments, which the runtime prefers to ours.
    pub(super) own_cidfile: Option<OsString>,
    pub(super) id: Option<String>,
    /// This is its first process, if that is on this host.
    pub init: Option<Identity>,
}

impl Container {
    /// If `spec` runs a container, adds a `--cidfile` to its arguments so that we learn which.
    pub fn prepare(spec: &mut Spec) -> io::Result<Option<Self>> {
        let Some((options, run)) = find_run(&spec.program, &spec.args) else { return Ok(None) };
        let folder = cidfile_folder::create(spec)?;
        let own_cidfile = own_cidfile(&spec.args).map(|file| spec.cwd.clone().unwrap_or_default().join(file));
        let container = Self {
            runtime: spec.program.clone().into(),
            options: spec.args.iter().take(options).cloned().collect(),
            env: spec.env.clone().into_iter().collect(),
            cwd: spec.cwd.clone().map(Into::into),
            folder: folder.into(),
            // One that is there already names somebody else's container.
            own_cidfile: own_cidfile
                .and_then(|file| std::path::absolute(file).ok())
                .filter(|file| !file.exists())
                .map(Into::into),
            id: None,
            init: None,
        };
        spec.args.splice(run + 1..run + 1, ["--cidfile".to_owned(), container.cidfile().display().to_string()]);
        Ok(Some(container))
    }

    fn cidfile(&self) -> PathBuf {
        Path::new(&self.folder).join("cid")
    }

    fn id(&self) -> Option<String> {
        self.id.clone().or_else(|| read_id(&self.cidfile())).or_else(|| read_id(Path::new(self.own_cidfile.as_ref()?)))
    }

    /// Removes the cidfiles, since the runtime would refuse to start the server again while one exists.
    pub fn discard_files(&self) {
        if let Some(file) =
            self.own_cidfile.as_ref().filter(|file| read_id(Path::new(file)).is_some_and(|id| Some(id) == self.id()))
        {
            let _ = fs::remove_file(file);
        }
        let _ = fs::remove_dir_all(&self.folder);
    }

    async fn run_runtime(&self, processes: &Processes, args: &[&str]) -> io::Result<Output> {
        let spec = Spec {
            program: self.runtime.clone().into(),
            args: self.options.iter().cloned().chain(args.iter().map(|arg| (*arg).to_owned())).collect(),
            env: self.env.iter().cloned().collect(),
            cwd: self.cwd.clone().map(PathBuf::from).filter(|cwd| cwd.is_dir()),
        };
        processes.run_command(&spec, Vec::new(), COMMAND_TIMEOUT).await
    }

    async fn init_pid(&self, processes: &Processes, id: &str) -> Option<i32> {
        let output = self.run_runtime(processes, &["inspect", "--format", "{{.State.Pid}}", id]).await.ok()?;
        String::from_utf8_lossy(&output.stdout).trim().parse().ok().filter(|pid| *pid > 0)
    }

    async fn remove(&self, processes: &Processes, id: &str) -> Result<(), String> {
        // It has had its grace, and podman's `rm` would give it ten seconds more. This fails if it has stopped.
        let _ = self.run_runtime(processes, &["kill", id]).await;
        let output = self.run_runtime(processes, &["rm", "-f", id]).await.map_err(|error| error.to_string())?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        // The runtimes give every failure one status, so only their words tell that `--rm` got there first.
        match output.exit.success() || REMOVED_ALREADY.iter().any(|words| stderr.to_lowercase().contains(words)) {
            true => Ok(()),
            false => Err(format!("`rm` {}: {}", output.exit, stderr.trim())),
        }
    }
}

/// Gives the number of arguments that are the runtime's own options, and the index of `run`. `compose run` and the like
/// are not matched.
fn find_run(program: &Path, args: &[String]) -> Option<(usize, usize)> {
    RUNTIMES.iter().find(|name| program.file_name().is_some_and(|file| file == **name))?;
    let mut options = 0;
    while let Some(option) = args.get(options).filter(|arg| arg.starts_with('-')) {
        let stands_alone = option.contains('=') || SWITCHES.contains(&option.as_str());
        options += if stands_alone { 1 } else { 2 };
    }
    let run = options + usize::from(args.get(options)? == "container");
    (args.get(run)? == "run").then_some((options, run))
}

fn own_cidfile(args: &[String]) -> Option<&str> {
    let separate = || args.iter().skip_while(|arg| *arg != "--cidfile").nth(1).map(String::as_str);
    args.iter().find_map(|arg| arg.strip_prefix("--cidfile=")).or_else(separate)
}

fn read_id(cidfile: &Path) -> Option<String> {
    let id = fs::read_to_string(cidfile).ok()?.trim().to_owned();
    id.starts_with(|first: char| first.is_ascii_alphanumeric()).then_some(id)
}

/// Learns the container's id and its first process, so that it can be measured.
pub async fn discover(processes: Processes, tree: TreeId) {
    let mut inspections = 0;
    while inspections < INSPECTIONS {
        tokio::time::sleep(POLL_INTERVAL * (1 << inspections)).await;
        let record = processes.0.table.lock().record(tree).filter(|record| record.schedule.is_none()).cloned();
        let Some((leader, mut container)) = record.and_then(|record| record.session.zip(record.container)) else {
            return;
        };
        // There is no id for as long as the image is being pulled.
        let Some(id) = container.id() else { continue };
        let pid = container.init_pid(&processes, &id).await;
        container.id = Some(id);
        // A daemon on another host, or in a virtual machine, names a pid that means something else here.
        container.init = pid.and_then(scan::identify).filter(|init| init.started >= leader.started);
        log::debug!("the container of pid {} has {:?} as its first process on this host", leader.pid, container.init);
        processes.0.table.lock().update(tree, |record| record.container = Some(container));
        inspections = if pid.is_some() { INSPECTIONS } else { inspections + 1 };
    }
}

/// Removes a tree's container and then forgets the tree, as the last step in ending it.
pub async fn remove(processes: Processes, tree: TreeId, container: Container) {
    if let Some(id) = container.id() {
        log::debug!("removing container {id}, as its client has ended");
        let mut outcome = container.remove(&processes, &id).await;
        if let Err(cause) = &outcome {
            log::debug!("trying once more to remove container {id}: {cause}");
            tokio::time::sleep(POLL_INTERVAL).await;
            outcome = container.remove(&processes, &id).await;
        }
        if let Err(cause) = outcome {
            processes.0.table.lock().warn(format!("container {id} may still run; remove it by hand. {cause}"));
        }
    }
    processes.0.table.lock().remove(tree);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<String> {
        line.split(' ').map(str::to_owned).collect()
    }

    #[test]
    fn only_a_runtimes_own_run_is_recognised() {
        for (program, args, expected) in [
            ("/usr/bin/docker", "run -i --rm image", Some((0, 0))),
            ("/usr/bin/docker", "--context run --debug container run image", Some((3, 4))),
            ("/usr/bin/podman", "--root=/srv run image", Some((1, 1))),
            ("/usr/bin/docker", "compose run service", None),
            ("/usr/bin/docker", "--debug mcp gateway run", None),
            ("/usr/bin/docker", "exec -i box run", None),
            ("/usr/bin/docker", "--context", None),
            ("/usr/bin/uv", "run server.py", None),
        ] {
            assert_eq!(find_run(Path::new(program), &words(args)), expected, "{program} {args}");
        }
    }

    #[test]
    fn a_servers_own_cidfile_counts_only_if_this_run_wrote_it() {
        let folder = tempfile::tempdir().unwrap();
        let prepare = || {
            let (args, cwd) = (words("run --cidfile mine image"), Some(folder.path().to_owned()));
            Container::prepare(&mut Spec { program: "docker".into(), args, cwd, ..Spec::default() }).unwrap().unwrap()
        };
        let writer = prepare();
        fs::write(folder.path().join("mine"), "abc123\n").unwrap();
        let latecomer = prepare();
        assert_eq!((writer.id().as_deref(), latecomer.id()), (Some("abc123"), None));

        latecomer.discard_files();
        assert!(folder.path().join("mine").exists());
        writer.discard_files();
        assert!(!folder.path().join("mine").exists());
    }
}
