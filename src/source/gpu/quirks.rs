//! Where drivers differ in what their figures mean.

use crate::source::host::{in_gvisor, in_pid_namespace};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(clippy::struct_excessive_bools, reason = "separate facts, not states")]
pub struct Quirks {
    /// The `_v3` process lists have a field more than their header says.
    pub wide_records: bool,
    /// PIDs are the host's, and we are in a container.
    pub foreign_pids: bool,
    /// Under gVisor the driver sees one process, the sandbox. Its PID stands for none in here, whatever the version.
    pub sandboxed: bool,
    /// A process's 0 bytes stands for a figure that was not available.
    pub false_zeros: bool,
}

impl Quirks {
    pub fn here(driver: &str) -> Self {
        let (quirks, sandboxed) = (Self::of(driver, in_pid_namespace()), in_gvisor());
        Self { sandboxed, foreign_pids: quirks.foreign_pids || sandboxed, ..quirks }
    }

    fn of(driver: &str, in_pid_namespace: bool) -> Self {
        let mut numbers = driver.split('.').map(str::parse::<u32>);
        let (Some(Ok(major)), Some(Ok(minor))) = (numbers.next(), numbers.next()) else { return Self::default() };
        Self {
            wide_records: major == 535 && (43..=86).contains(&minor),
            foreign_pids: in_pid_namespace && (major, minor) <= (535, 104),
            false_zeros: in_pid_namespace && major <= 560,
            sandboxed: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quirks_follow_the_version_and_the_namespace() {
        let of = |driver, inside| {
            let quirks = Quirks::of(driver, inside);
            [quirks.wide_records, quirks.foreign_pids, quirks.false_zeros]
        };
        assert_eq!(of("470.82.01", false), [false, false, false]);
        assert_eq!(of("535.54.03", false), [true, false, false]);
        assert_eq!(of("535.104.05", true), [false, true, true]);
        assert_eq!(of("535.113.01", true), [false, false, true]);
        assert_eq!(of("580.178.04", true), [false, false, false]);
        assert_eq!(of("", true), [false, false, false]);
    }
}
