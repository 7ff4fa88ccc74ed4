//! What would explain the bytes that are `unattributed`: the screen's offer, and the notices of a report.

use std::collections::BTreeSet;

use crate::model::{
    bands::{Band, Bands},
    record::{Memory, Process},
};

/// `PR_SET_PTRACER`, which Python has no name for.
const SET_PTRACER: u32 = 0x5961_6d61;

/// Whether enough of a total is unattributed for that to be worth advice: over a twentieth.
pub fn is_notable(bands: Bands) -> bool {
    bands.get(Band::Unattributed).0 > bands.total().0 / 20
}

/// A way to learn more of a watched process, in the order in which they are offered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    Attach,
    /// Attaching, where that takes root.
    SudoAttach,
    Probe,
    Sudo,
    /// Root that still may not read a process is in a container without `CAP_SYS_PTRACE`.
    Capability,
    /// The job itself can let a process of the same user read it.
    AllowPtrace,
    Run,
}

/// The ways that would help with one memory of a process, for a vramscope that runs as `own_uid`.
pub fn ways(process: &Process, memory: Memory, has_baseline: bool, own_uid: u32) -> Vec<Way> {
    let on_gpu = memory != Memory::Host;
    // A process with no user is in another PID namespace, out of reach.
    let is_in_reach = on_gpu && process.uid.is_some();
    let has_rights = !process.unreadable && (own_uid == 0 || process.uid == Some(own_uid));
    let helps = [
        (Way::Attach, is_in_reach && has_rights),
        (Way::SudoAttach, is_in_reach && !has_rights && own_uid != 0),
        (Way::Probe, on_gpu && !has_baseline),
        (Way::Sudo, process.unreadable && own_uid != 0),
        (Way::Capability, process.unreadable && own_uid == 0),
        (Way::AllowPtrace, on_gpu && process.unreadable && process.uid == Some(own_uid)),
        (Way::Run, on_gpu),
    ];
    helps.into_iter().filter_map(|(way, helps)| (helps && !process.traced).then_some(way)).collect()
}

/// A way, as the screen offers it.
pub struct Offer {
    /// A few words, for a list of all the ways.
    pub label: String,
    pub text: String,
    /// To be copied whole.
    pub paste: Option<String>,
}

impl Way {
    /// `watcher` is the PID of the vramscope that is watching live. Without one, a way that needs it has no offer.
    pub fn offer(self, job: u32, watcher: Option<u32>) -> Option<Offer> {
        let (label, text) = match (self, watcher) {
            (Self::Attach | Self::SudoAttach, None) => return None,
            (Self::Attach, _) => (
                "a to attach",
                "Press a. It loads the tracer into the running job, which pauses for a few milliseconds.",
            ),
            (Self::SudoAttach, _) => {
                let line = format!("sudo $(which vramscope) attach {job}");
                let text = format!(
                    "Run `{line}`, which pauses the job for a few milliseconds. Without `attach {job}`, \
                     root only reads its counters."
                );
                return Some(Offer { label: line, text, paste: None });
            }
            (Self::Probe, Some(_)) => {
                ("p to probe", "Press p. The probe measures what a context costs on this GPU, and remembers it.")
            }
            (Self::Probe, None) => {
                ("vramscope probe", "Run `vramscope probe` on that machine, to measure what a context costs.")
            }
            (Self::Sudo, _) => {
                ("sudo", "Run `sudo $(which vramscope)`. Root may read PyTorch's counters; the job is not touched.")
            }
            (Self::Capability, _) => {
                ("SYS_PTRACE", "Root in a container lacks the right: start it with `--cap-add SYS_PTRACE`.")
            }
            (Self::AllowPtrace, _) => {
                let pid = watcher?;
                let text = format!(
                    "Paste this into the live notebook or interpreter. It permits this vramscope (PID {pid}) and its \
                     children to read, write and debug that process until either exits; vramscope only reads."
                );
                return Some(Offer {
                    label: "a line to paste (w)".into(),
                    text,
                    paste: Some(allow_ptrace(&pid.to_string())),
                });
            }
            (Self::Run, _) => {
                ("vramscope run", "Start the job as `vramscope run -- COMMAND`. Every band is measured, with no root.")
            }
        };
        Some(Offer { label: label.into(), text: text.into(), paste: None })
    }
}

fn allow_ptrace(tracer: &str) -> String {
    format!("import ctypes; ctypes.CDLL(None).prctl({SET_PTRACER:#x}, {tracer}, 0, 0, 0)")
}

/// The texts of the notices in `topic::OFFERS`, for a machine on which these ways would help. Empty where none would.
pub fn notices(ways: &BTreeSet<Way>) -> [String; 2] {
    let clause = |way: &Way| match way {
        Way::Attach => Some("`vramscope attach PID` (a) traces a running job"),
        Way::SudoAttach => Some("`sudo $(which vramscope) attach PID` traces a running job"),
        Way::Probe => Some("`vramscope probe` (p) measures a context"),
        Way::Sudo => Some("sudo gives the right to read a job's memory"),
        Way::Capability => Some("a container needs `--cap-add SYS_PTRACE` to read a job's memory"),
        Way::AllowPtrace => None,
        Way::Run => Some("`vramscope run -- CMD` measures every band"),
    };
    let clauses: Vec<_> = ways.iter().filter_map(clause).collect();
    let general = (!clauses.is_empty()).then(|| format!("To place unattributed bytes: {}.", clauses.join("; ")));
    // A report is read after its vramscope has exited, so the line must admit any process and not one PID.
    let ptrace = ways.contains(&Way::AllowPtrace).then(|| {
        format!(
            "To let vramscope read a live Python job's counters, paste into it: {} (any process of yours may then \
             read, change and debug it).",
            allow_ptrace("ctypes.c_long(-1)")
        )
    });
    [general, ptrace].map(Option::unwrap_or_default)
}

#[cfg(test)]
mod tests {
    use super::{Way::*, *};

    #[test]
    fn only_what_would_help_is_offered() {
        let (gpu, job) = (Memory::Gpu(0), Process { uid: Some(7), unreadable: true, ..Process::default() });
        assert_eq!(ways(&job, gpu, false, 7), [SudoAttach, Probe, Sudo, AllowPtrace, Run]);
        assert_eq!(ways(&Process { unreadable: false, ..job.clone() }, gpu, true, 7), [Attach, Run]);
        assert_eq!(ways(&job, gpu, true, 8), [SudoAttach, Sudo, Run]);
        assert_eq!(ways(&job, Memory::Host, false, 0), [Capability]);
        assert_eq!(ways(&Process { traced: true, ..job }, gpu, false, 7), []);
    }
}
