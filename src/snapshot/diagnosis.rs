//! What a look at a hung server's processes found.

use serde::{Deserialize, Serialize};

use crate::model::{Text, named_enum};

/// Serialises as `diagnosis` in `status --json` and `events --json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Diagnosis {
    pub kind: DiagnosisKind,
    pub message: Text,
}

named_enum! {
    DiagnosisKind {
        Stopped = "stopped",
        Spinning = "spinning",
        WaitingForChild = "waiting_for_child",
        WaitingForLock = "waiting_for_lock",
        WaitingForNetwork = "waiting_for_network",
        WaitingForDisk = "waiting_for_disk",
        HostPressure = "host_pressure",
    } else Unknown = "unknown"
}
