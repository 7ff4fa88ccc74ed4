//! `run --record FOLDER/` for each task, and then one report.

use std::{
    fs,
    process::{Command, Stdio},
};

use crate::{
    machine,
    support::{
        Job, Sandbox, assert_has, python,
        report::{finding, items, mib},
        stderr, wait_for,
    },
    tty::Tty,
};

fn task(sandbox: &Sandbox, rank: u32, flags: &[&str], then: &str) -> Command {
    let mut command = sandbox.vramscope(&[&["run", "--no-tui"], flags, &["--", python(), "job.py"]].concat());
    command.env("LD_PRELOAD", sandbox.path("lib/libkernel.so")).env("THEN", then);
    command.env("RANK", rank.to_string()).env("WORLD_SIZE", "4").stderr(Stdio::piped());
    command
}

/// Runs the tasks side by side, and gives their summaries.
fn launch(sandbox: &Sandbox, ranks: &[u32], flags: &[&str], then: &str) -> Vec<String> {
    let started: Vec<_> = ranks.iter().map(|&rank| task(sandbox, rank, flags, then).spawn().unwrap()).collect();
    started.into_iter().map(|task| stderr(&task.wait_with_output().unwrap())).collect()
}

fn file(sandbox: &Sandbox, end: &str) -> String {
    let mut paths = fs::read_dir(sandbox.path("job")).unwrap().map(|entry| entry.unwrap().path().display().to_string());
    paths.find(|path| path.ends_with(end)).unwrap()
}

const FOLDER: &[&str] = &["--record", "job/"];

#[test]
fn a_folder_is_one_job_and_its_report_says_which_rank_is_heavier_and_why() {
    let sandbox = machine();
    let summaries = launch(&sandbox, &[0, 1, 2, 3], FOLDER, "");
    assert!(summaries[0].lines().count() > 4 && summaries[0].contains("rank 0 of 4"), "{}", summaries[0]);
    assert!(summaries[1..].iter().all(|summary| summary.lines().count() == 2), "{summaries:#?}");
    assert_has(&summaries[1], &["rank 1 exited with status 0, GPU peak 1.8 GiB"]);

    let text = sandbox.stdout(&["report", "job"]);
    let answer = "is the heaviest: 1.8 GiB in use on a GPU at its peak, against 1.5 GiB for the median rank.";
    assert_has(&text, &["4 ranks on 1 node", answer, "Rank 1 needs 300 MiB more", "job.py:6 | cuda.cuMemAlloc_v2("]);
    assert!(text.lines().any(|row| row.starts_with("0, 2-3 ")) && !text.contains("missing"), "{text}");
    assert_eq!(sandbox.stdout(&["report"]), text);
    assert_has(&sandbox.stdout(&["report", "job:rank3:loaded"]), &[answer, "(rank 3, "]);
    assert_has(&sandbox.stdout(&["report", "job", "--html", "-"]), &[answer, "0, 2-3", "job.py:6"]);
    assert_has(&sandbox.failure(&["report", "job:rank9"]).1, &["no rank 9; choose from 0-3"]);
    assert_has(&sandbox.failure(&["report", "job:rank9", "--json"]).1, &["no rank 9"]);
    assert_has(&sandbox.failure(&["report", "job", "-p", "1,2"]).1, &["only one rank or PID"]);

    let report = sandbox.json(&["report", "--json", "job/"]);
    for processes in [&report["processes"], &report["marks"][0]["processes"]] {
        let extra = items(processes).iter().map(|it| finding(it, "imbalance").map(|it| mib(&it["bytes"])));
        assert_eq!(extra.collect::<Vec<_>>(), [None, Some(300), None, None]);
    }
    assert_eq!((items(&report["devices"]).len(), &report["processes"][2]["node"]), (1, &report["host"]));

    let diff = sandbox.json(&["diff", "--json", "job:rank0", "job:rank1"]);
    assert_eq!(
        (items(&diff["processes"]).len(), mib(&diff["processes"][0]["gpu"][0]["peak_in_use"]["total"]["change"])),
        (1, 300)
    );

    let mut tty = Tty::vramscope(&sandbox, &["replay", "job/"]);
    tty.expect(&["4 ranks", "rank 1: imbalance", "Rank 1 needs 300 MiB more"]);
    tty.press("r");
    tty.expect(&["0, 2-3", "+300 MiB"]);
    tty.press("r\x1b[C");
    tty.expect(&["rank 2 on"]);
    tty.press("\r");
    tty.expect(&["replay of", "workspace ~0.98 ~0.98", "Esc nodes"]);
    tty.quit();
}

#[test]
fn the_rank_that_failed_first_leads_though_another_is_heavier() {
    let sandbox = machine();
    // Rank 3 fails a mark earlier than rank 2, and later by the clock.
    launch(&sandbox, &[0, 1, 2], FOLDER, "mark('trained'); rank == 2 and sys.exit(alloc(70 << 30) + 1)");
    launch(&sandbox, &[3], FOLDER, "sys.exit(alloc(70 << 30) + 1)");
    let text = sandbox.stdout(&["report", "job"]);
    assert!(text.lines().any(|line| line.starts_with("Rank 3 on ")), "{text}");
    assert_has(
        &text,
        &["ran out of GPU memory first.", "Then rank 2 on", "asked for 70.0 GiB", "out of memory, status 1"],
    );
    assert_eq!(sandbox.json(&["report", "--json", "job"])["failures"][0]["rank"], 3);
}

#[test]
fn a_file_that_is_missing_cut_short_unreadable_or_being_written_is_named_and_the_rest_is_read() {
    let sandbox = machine();
    launch(&sandbox, &[0, 1], FOLDER, "");
    let cut = file(&sandbox, "_rank0.vrs");
    let bytes = fs::read(&cut).unwrap();
    fs::write(&cut, &bytes[..bytes.len() / 3]).unwrap();
    fs::write(sandbox.path("job/other.vrs"), "no recording").unwrap();
    let running = Job::start_piped(&mut task(&sandbox, 3, FOLDER, "input()"));
    let text = wait_for("rank 3", || Some(sandbox.stdout(&["report", "job"])).filter(|it| it.contains("(rank 3)")));
    let phrases =
        ["rank 2 is missing", "(rank 0) was cut short", "(rank 3) is still being written", "cannot read job/other.vrs"];
    assert_has(&text, &phrases);
    assert_has(&text, &["(rank 1, python3 job.py), traced"]);
    assert_eq!(sandbox.json(&["report", "--json", "job"])["complete"], false);
    drop(running);
}

#[test]
fn a_job_that_is_started_again_keeps_the_old_files_and_reports_the_new() {
    let sandbox = machine();
    launch(&sandbox, &[0, 1], FOLDER, "");
    launch(&sandbox, &[0, 1], FOLDER, "rank == 0 and alloc(900 * MiB)");
    assert_eq!(fs::read_dir(sandbox.path("job")).unwrap().count(), 4);
    assert_has(
        &sandbox.stdout(&["report", "job"]),
        &["2 ranks", "Rank 0 needs 600 MiB more", "Left out: 2 of the files"],
    );
    let earlier = [file(&sandbox, "_rank0.vrs"), file(&sandbox, "_rank1.vrs")];
    assert_has(&sandbox.stdout(&["report", &earlier[0], &earlier[1]]), &["Rank 1 needs 300 MiB more"]);
}

#[test]
fn ranks_in_one_run_are_compared_and_runs_one_after_another_are_not() {
    let sandbox = machine();
    let report = |script: &str| {
        let mut run = sandbox.vramscope(&["run", "--no-tui", "--", "sh", "-c", script, python()]);
        stderr(&run.env("LD_PRELOAD", sandbox.path("lib/libkernel.so")).output().unwrap())
    };
    let meet = "export THEN='open(f\"at{rank}\", \"w\"); wait_for(f\"at{1 - rank}\")'";
    assert_has(&report(&format!("{meet}; RANK=0 $0 job.py & RANK=1 $0 job.py; wait")), &["Rank 1 needs 300 MiB more"]);
    assert_has(
        &sandbox.stdout(&["diff", ":rank0", ":rank1"]),
        &["(rank 0) -> PID", "at job.py:6 0 B 300 MiB +300 MiB"],
    );
    let summary = report("RANK=0 $0 job.py; sleep 1; RANK=1 $0 job.py");
    assert!(!summary.contains("imbalance"), "{summary}");
}
