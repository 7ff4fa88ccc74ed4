//! Splits a change of the resident set among the Python threads that caused it. Pure.
//!
//! A page becomes resident through a fault, and the kernel counts those by thread. It does not count what a thread
//! frees, so that is inferred from which threads ran.

/// What one Python thread did between two looks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub faults: u64,
    /// Time on a processor, in any unit.
    pub ran: u64,
    /// What it has been seen to free before.
    pub freed_before: u64,
}

/// The faults of the threads that run no Python, and of those that have exited.
#[derive(Clone, Copy, Debug, Default)]
pub struct Others {
    pub faults: u64,
    /// Of the one that had most.
    pub most: u64,
}

#[derive(Debug, PartialEq)]
pub struct Split {
    /// In bytes, for each thread. What is left of the change belongs to no line.
    pub changes: Vec<i64>,
    /// A thread that ran alone, and what it freed.
    pub freed: Option<(usize, u64)>,
}

pub fn split(change: i64, threads: &[Work], mut others: Others, page_size: u64) -> Split {
    let mut faults: Vec<u64> = threads.iter().map(|thread| thread.faults).collect();
    let in_python: u64 = faults.iter().sum();
    // A parallel operation, as OpenMP's: one Python thread takes a share of the work, and native ones do the rest.
    if let Some(leader) =
        faults.iter_mut().find(|faults| **faults * 20 >= in_python * 19 && **faults * 2 >= others.most)
    {
        *leader += std::mem::take(&mut others.faults);
    }
    let all = faults.iter().sum::<u64>() + others.faults;
    let touched = (all * page_size) as i64;
    if change > touched + touched / 4 {
        // A fault can bring in many pages: a huge page, or a file's neighbours. So counts cannot be compared.
        let is_alone = |&own: &u64| if all == 0 { threads.len() == 1 } else { own * 20 >= all * 19 };
        return Split {
            changes: faults.iter().map(|own| if is_alone(own) { change } else { 0 }).collect(),
            freed: None,
        };
    }
    let gained = touched.max(change);
    let share = |faults: u64| (i128::from(gained) * i128::from(faults) / i128::from(all.max(1))) as i64;
    let mut changes: Vec<_> = faults.into_iter().map(share).collect();
    // Native threads are taken to have freed their own pages first.
    let freed = (gained - change - share(others.faults)).max(0);
    let ran: u64 = threads.iter().map(|thread| thread.ran).sum();
    let running = || threads.iter().enumerate().filter(|(_, thread)| thread.ran > 0 || thread.faults > 0);
    let alone = running().find(|(_, thread)| thread.ran * 10 >= ran * 9).map(|(index, _)| index);
    let likeliest = || running().max_by_key(|(_, thread)| (thread.freed_before, thread.faults)).map(|(index, _)| index);
    if let Some(index) = alone.or_else(likeliest) {
        changes[index] -= freed;
    }
    Split { changes, freed: alone.map(|index| (index, freed as u64)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A page is one byte here. Each thread is its faults, the time that it ran and what it has freed before.
    fn changes(change: i64, threads: &[(u64, u64, u64)], others: (u64, u64)) -> Vec<i64> {
        let threads: Vec<_> =
            threads.iter().map(|&(faults, ran, freed_before)| Work { faults, ran, freed_before }).collect();
        split(change, &threads, Others { faults: others.0, most: others.1 }, 1).changes
    }

    #[test]
    fn growth_goes_to_the_threads_that_took_the_faults() {
        assert_eq!(changes(100, &[(0, 9, 0), (100, 1, 0)], (0, 0)), [0, 100]);
        assert_eq!(changes(100, &[(30, 1, 0), (70, 1, 0)], (0, 0)), [30, 70]);
    }

    #[test]
    fn a_native_threads_growth_has_no_line_unless_python_works_alongside() {
        assert_eq!(changes(100, &[(0, 9, 0)], (100, 100)), [0]);
        assert_eq!(changes(100, &[(2, 9, 0)], (98, 98)), [2]);
        assert_eq!(changes(100, &[(25, 9, 0), (0, 0, 0)], (75, 25)), [100, 0]);
    }

    #[test]
    fn huge_pages_go_to_a_thread_only_if_it_faulted_alone() {
        assert_eq!(changes(5_120, &[(0, 1, 0), (10, 1, 0)], (0, 0)), [0, 5_120]);
        assert_eq!(changes(5_120, &[(90, 1, 0), (10, 1, 0)], (0, 0)), [0, 0]);
    }

    #[test]
    fn a_thread_that_frees_what_it_takes_gets_none_of_anothers_leak() {
        assert_eq!(changes(10, &[(500, 5, 900), (10, 5, 0)], (0, 0)), [0, 10]);
        assert_eq!(changes(-200, &[(0, 50, 0), (0, 1, 900)], (0, 0)), [-200, 0]);
        assert_eq!(changes(-200, &[(0, 0, 0)], (0, 0)), [0]);
    }
}
