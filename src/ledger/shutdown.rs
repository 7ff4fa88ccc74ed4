//! Python's exit runs every library's destructors, which reads in pages that the job never needed. Those readings
//! are kept out of the samples, or the host's peak would be a moment that says nothing of the job.

use crate::model::{event::Resident, units::Bytes};

/// More than this is the job's own doing, as when an exit handler saves a checkpoint.
const HEAP_OF_AN_EXIT: Bytes = Bytes::mib(16);

#[derive(Default)]
pub struct Shutdown {
    /// The last reading from before it.
    before: Resident,
    /// The highest reading that was kept out.
    pub highest: Option<Bytes>,
}

impl Shutdown {
    /// Whether to take this reading.
    pub fn admits(&mut self, reading: Resident, has_begun: bool) -> bool {
        if !has_begun {
            self.before = reading;
        }
        let is_exit = reading.total > self.before.total && reading.anonymous <= self.before.anonymous + HEAP_OF_AN_EXIT;
        self.highest = self.highest.max(is_exit.then_some(reading.total));
        !is_exit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rise_in_file_pages_during_the_exit_is_kept_out() {
        let mut shutdown = Shutdown::default();
        let readings = [(500, 300, false), (900, 300, false), (1200, 290, true), (800, 100, true), (1500, 900, true)];
        let taken = readings.map(|(total, anonymous, has_begun)| {
            shutdown.admits(Resident { total: Bytes::mib(total), anonymous: Bytes::mib(anonymous) }, has_begun)
        });
        assert_eq!((taken, shutdown.highest), ([true, true, false, true, true], Some(Bytes::mib(1200))));
    }
}
