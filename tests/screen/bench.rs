//! `cargo test --release --test screen bench_ -- --ignored --nocapture`

use std::{
    fs,
    time::{Duration, Instant},
};

use crate::{
    support::{BINARY, GIB, MIB},
    terminal::{DRAWN, machine},
    tty::Tty,
};

/// The processor time of the thread that draws.
fn screen_time(tty: &Tty) -> Duration {
    let figures = fs::read_to_string(format!("/proc/{0}/task/{0}/schedstat", tty.pid())).unwrap();
    Duration::from_nanos(figures.split(' ').next().unwrap().parse().unwrap())
}

#[test]
#[ignore = "a benchmark"]
fn bench_first_frame_and_the_cost_of_drawing() {
    let (sandbox, job) = machine();
    let began = Instant::now();
    let mut tty = Tty::start(&sandbox, &[BINARY], (160, 48));
    tty.expect(DRAWN);
    println!("first frame: {:.1?}", tty.first_output.unwrap() - began);
    for (name, changing) in [("changing", true), ("still", false)] {
        let (began, time, bytes) = (Instant::now(), screen_time(&tty), tty.bytes.len());
        for step in (0..).take_while(|_| began.elapsed() < Duration::from_secs(20)) {
            if changing {
                sandbox.hold(0, job.pid(), GIB + step * 97 % 1_000 * MIB);
            }
            tty.read();
        }
        let seconds = began.elapsed().as_secs_f64();
        let share = screen_time(&tty).saturating_sub(time).as_secs_f64() / seconds * 100.0;
        println!("{name}: drawing takes {share:.2}% of a core, {:.0} B/s", (tty.bytes.len() - bytes) as f64 / seconds);
    }
    tty.quit();
}
