//! The slow work, kept off the tick and within a share of the time: descriptions, children, the search for counters,
//! and choosing which process to survey.

use std::{
    sync::{Arc, atomic::Ordering},
    thread,
};

use super::{
    Watch,
    allowance::Allowance,
    counters,
    entry::{Entry, Reason},
    families::Families,
    survey::survey,
};
use crate::{
    model::{
        event::EventKind,
        units::{Bytes, Time},
    },
    os::lock::lock,
    source::{
        OomCounter,
        host::{self, identity, machine::HostMemory, process_tree},
    },
};

const ROUND: Time = Time::millis(500);
/// A budget must count a child that lives only briefly, and copy-on-write peaks just before the workers exit.
const ROUND_WITH_BUDGET: Time = Time::millis(100);
/// Rounds are short at first, so that the first picture is complete.
const FIRST_ROUNDS: (Time, Time) = (Time::millis(25), Time::millis(400));
const COUNT_CHILDREN: Time = Time::seconds(2);
const RANK_BY_SIZE: Time = Time::seconds(5);
const CHECK_DESCRIPTION: Time = Time::seconds(2);
/// Every so many checks, all of the description is read again: a limit can change with nothing else.
const CHECKS_A_FULL_ONE: u32 = 15;
const LARGEST_SHOWN: usize = 12;
/// Over the long run, all processes together have their mappings read for at most one part in this many of the time.
const SHARE_OF_ALL: u64 = 400;
const READ_HOST_MEMORY: Time = Time::seconds(2);
/// A process's first few surveys are outside the common share, so that many jobs starting at once are all placed.
const FREE_SURVEYS: u32 = 24;
/// The most time that a round gives to those.
const FIRST_SURVEYS: Time = Time::millis(100);

pub fn run(watch: &Arc<Watch>) {
    let began = watch.clock.now();
    let has_budget = watch.filter.job_mark.is_some();
    let (mut count_due, mut rank_due) = (began + FIRST_ROUNDS.1, Time::ZERO);
    let (mut families, mut allowance) = (Families::default(), Allowance::one_part_in(SHARE_OF_ALL));
    let (mut host_memory, mut host_memory_due) = (HostMemory::default(), Time::ZERO);
    watch.show_named();
    while watch.sink.is_open() {
        let now = watch.clock.now();
        let is_early = now < began + FIRST_ROUNDS.1;
        if now >= host_memory_due {
            host_memory_due = now + READ_HOST_MEMORY;
            watch.sink.send(host_memory.read_if_moved().map(EventKind::HostLoad));
        }
        if now >= rank_due && show_largest(watch) {
            rank_due = now + RANK_BY_SIZE;
        }
        if has_budget
            || (now >= count_due && watch.table().entries.values().any(|entry| entry.reason > Reason::Largest))
        {
            show_children(watch);
            // A traced job's sum must count its untraced children too, so those are looked for in every round.
            let has_traced = watch.table().entries.values().any(|entry| entry.reason == Reason::Followed);
            count_due = now + if has_traced { ROUND } else { COUNT_CHILDREN.max(watch.pace.interval) };
        }
        check_descriptions(watch, now);
        super::parked::update(watch);
        let to_search = counters::to_search(&watch.table(), now);
        for pid in to_search {
            counters::search(watch, pid);
        }
        counters::explain(watch);
        // Before the surveys of single processes, which would use up the share that the whole family's needs.
        families.update(watch);
        survey_newcomers(watch, now);
        while allowance.allows(Time::ZERO, now)
            && let Some(pid) = most_urgent(watch, now)
        {
            allowance.spend(survey(watch, pid), now);
        }
        let rest = match () {
            () if is_early => FIRST_ROUNDS.0,
            () if has_budget => ROUND_WITH_BUDGET,
            () => ROUND.max(watch.pace.interval.min(COUNT_CHILDREN)),
        };
        thread::park_timeout(rest.into());
    }
}

fn survey_newcomers(watch: &Watch, now: Time) {
    let limit = lock(&watch.host_limit).map(|it| it.limit);
    let rank = |entry: &Entry| {
        let (survey, resident) = (&entry.survey, entry.resident?);
        let has_grown = || survey.urgency(resident, now).is_some_and(|moved| moved >= Bytes::mib(16));
        // Only a survey shows whether an RSS that is over the budget counts the pages of some file twice.
        let has_mapped_more =
            survey.asked || survey.last.is_some_and(|(.., then)| resident.mapped() >= then.mapped() + Bytes::mib(1));
        let needs_check = entry.process.of_job && has_mapped_more && limit.is_some_and(|limit| resident.total > limit);
        let is_wanted = needs_check || (entry.reason >= Reason::Chosen && has_grown());
        let is_due = survey.last.is_none() || (survey.count < FREE_SURVEYS && is_wanted);
        // One that has come since the families were read waits for the next round: its pages are in their figures.
        (is_due && entry.family.is_some()).then_some((survey.last.is_none(), entry.reason, entry.process.pid))
    };
    let mut new: Vec<_> = watch.table().entries.values().filter_map(rank).collect();
    new.sort_unstable();
    let mut spent = Time::ZERO;
    while spent < FIRST_SURVEYS
        && let Some((.., pid)) = new.pop()
    {
        spent += survey(watch, pid);
    }
}

fn most_urgent(watch: &Watch, now: Time) -> Option<u32> {
    let urgency = |entry: &Entry| Some((entry.survey.urgency(entry.resident?, now)?, entry.process.pid));
    watch.table().entries.values().filter_map(urgency).max().map(|(_, pid)| pid)
}

/// Shows the descendants of the processes that are shown, and those of the job's that have left the tree.
pub fn show_children(watch: &Watch) {
    let mut process_tree = lock(&watch.process_tree);
    process_tree.update();
    let unknown: Vec<_> = process_tree.marked().filter(|pid| !watch.table().entries.contains_key(pid)).collect();
    for identity in unknown.into_iter().filter_map(identity::describe) {
        watch.table().admit(identity, Reason::Child, &watch.sink);
    }
    let is_root = |entry: &&Entry| entry.reason > Reason::Largest && entry.identity.is_some();
    let roots: Vec<_> = watch.table().entries.values().filter(is_root).map(|entry| entry.process.pid).collect();
    // A job that attached to itself has started this collector, which is no part of it.
    for (pid, parent) in process_tree.descendants(&roots).into_iter().filter(|&(pid, _)| pid != std::process::id()) {
        // The process tree may remember an earlier process of the same PID.
        if let Some(identity) = identity::describe(pid).filter(|identity| identity.process.parent == Some(parent)) {
            watch.table().admit(identity, Reason::Child, &watch.sink);
        }
    }
    watch.table().extend_job(&watch.sink);
}

/// With no driver and no PID named, shows the processes with the most host memory. Says whether that was the case.
pub fn show_largest(watch: &Watch) -> bool {
    let wanted =
        watch.devices.are_missing() && watch.falls_back.load(Ordering::Relaxed) && watch.filter.pids.is_empty();
    if wanted {
        let others =
            process_tree::by_size().into_iter().filter(|&pid| pid != std::process::id()).filter_map(identity::describe);
        for identity in others.filter(|identity| watch.filter.takes(&identity.process)).take(LARGEST_SHOWN) {
            watch.table().admit(identity, Reason::Largest, &watch.sink);
        }
    }
    wanted
}

/// Notices an `exec`, a new title, a lost parent, or newly granted rights.
fn check_descriptions(watch: &Watch, now: Time) {
    let mut due = Vec::new();
    for entry in watch.table().entries.values_mut().filter(|entry| now >= entry.checked.0 + CHECK_DESCRIPTION) {
        entry.checked = (now, entry.checked.1 + 1);
        let Some(identity) = &mut entry.identity else { continue };
        let renewed = identity.oom.as_ref().map(OomCounter::renewed);
        entry.oom = std::mem::replace(&mut identity.oom, renewed);
        due.push((identity.clone(), entry.checked.1.is_multiple_of(CHECKS_A_FULL_ONE)));
    }
    for (known, in_full) in due {
        let (process, started) = (&known.process, known.started);
        let Some(stat) = host::stat(process.pid) else { continue };
        if let Some(entry) = watch.table().entries.get_mut(&process.pid) {
            entry.note_activity(stat.utime + stat.stime, now, &watch.sink);
        }
        if (in_full || !identity::still_describes(&known, &stat))
            && let Some(identity) = identity::describe(process.pid).filter(|identity| identity.started == started)
        {
            let mut table = watch.table();
            if let Some(reason) = table.entries.get(&process.pid).map(|entry| entry.reason) {
                table.admit(identity, reason, &watch.sink);
            }
        }
    }
}
