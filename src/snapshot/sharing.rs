//! Works out what the private copies of a server cost, beside one shared copy.

use std::fmt;

use super::Snapshot;
use crate::model::{ServerName, units};

/// The measured memory of the running private instances of one server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sharing {
    pub copies: usize,
    pub total_bytes: u64,
    /// This assumes that a shared copy would be as large as the largest of them.
    pub freed_bytes: u64,
}

impl Snapshot {
    /// Gives `None` unless at least two private instances of the server have been measured.
    pub fn sharing(&self, server: &ServerName) -> Option<Sharing> {
        let first = self.servers.partition_point(|row| row.key.server < *server);
        let rows = self.servers.iter().skip(first).take_while(|row| row.key.server == *server);
        let sizes: Vec<u64> = rows.filter(|row| row.private).filter_map(|row| row.memory_bytes).collect();
        let total_bytes = sizes.iter().copied().fold(0, u64::saturating_add);
        let freed_bytes = total_bytes - sizes.iter().max()?;
        (sizes.len() > 1).then_some(Sharing { copies: sizes.len(), total_bytes, freed_bytes })
    }
}

impl fmt::Display for Sharing {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (total, freed) = (units::size(self.total_bytes), units::size(self.freed_bytes));
        write!(formatter, "{} private copies use {total}; scope = \"shared\" would free about {freed}.", self.copies)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::model::InstanceKey;
    use crate::snapshot::Row;

    #[test]
    fn all_but_the_largest_running_private_copy_would_be_freed() {
        let rows = [
            ("files", true, Some(30)),
            ("files", true, Some(50)),
            ("files", true, None),
            ("git", false, Some(70)),
            ("git", false, Some(70)),
            ("notes", true, Some(90)),
        ];
        let row = |(name, private, memory_bytes)| {
            Arc::new(Row { key: InstanceKey::shared(name), private, memory_bytes, ..Row::default() })
        };
        let snapshot = Snapshot { servers: rows.map(row).into(), ..Snapshot::default() };
        let sharing = ["files", "git", "notes"].map(|name| snapshot.sharing(&name.into()));
        assert_eq!(sharing, [Some(Sharing { copies: 2, total_bytes: 80, freed_bytes: 30 }), None, None]);
    }
}
