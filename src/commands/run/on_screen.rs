//! `run` with the screen. The job is the collector's child, and outlives both the screen and its terminal.

use std::{
    io, iter,
    path::Path,
    sync::{Arc, Mutex, mpsc},
    thread,
};

use anyhow::Context;
use nix::{
    sys::{
        prctl::set_child_subreaper,
        signal::{Signal, killpg},
    },
    unistd::{getpgrp, tcgetpgrp},
};

use super::{Args, conclude, name_crash_file, print_notice};
use crate::{
    client::{
        Channel,
        launch::{Launch, REPLY_TIMEOUT, Reply},
    },
    collector::job::{self, Change},
    commands::{
        NO_THREAD,
        screen::{self, Left},
    },
    os::{
        lock::lock,
        signals::{self, Placement, Relay},
    },
    tui::{Closer, Feed},
};

/// These are about the terminal, which the job does not have.
const FOR_THE_SCREEN: [Signal; 6] =
    [Signal::SIGHUP, Signal::SIGTSTP, Signal::SIGCONT, Signal::SIGTTIN, Signal::SIGTTOU, Signal::SIGWINCH];

/// Call it before the collector starts.
pub fn prepare() -> anyhow::Result<Relay> {
    // If the collector is killed, the job becomes our child, and we still learn its status.
    if let Err(error) = set_child_subreaper(true) {
        log::warn!("cannot adopt the job if its collector dies: {error}");
    }
    Relay::start(&FOR_THE_SCREEN).context("cannot listen for signals")
}

/// `early` has what the collector said before `Started`.
pub fn run(
    args: &Args,
    launch: &Launch,
    pid: u32,
    recording: &Path,
    control: Channel,
    mut relay: Relay,
    early: Vec<Reply>,
) -> u8 {
    // The job is in its collector's session, or in one of its own.
    relay.start_witnesses(&[Placement::OtherSession]);
    let (screen, (sender, replies)) = (args.looks.screen(), mpsc::channel());
    let (feed, closer) = (screen.feed(), screen.closer());
    let mut supervisor =
        Supervisor { pid, control: Some(control), relay, feed, closer, sender, has_ended: false, is_done: false };
    for reply in early {
        supervisor.handle(reply);
    }
    let supervisor = Arc::new(Mutex::new(supervisor));
    let theirs = Arc::clone(&supervisor);
    let left = match thread::Builder::new().name("supervise".into()).spawn(move || lock(&theirs).run(true)) {
        Ok(_) => screen::follow_run(screen, recording),
        Err(error) => Err(anyhow::Error::new(error).context(NO_THREAD)),
    };
    if let Err(error) = &left {
        print_notice(&format!("{error:#}"));
        print_notice("waiting for the job with no screen; its output is in a log beside the recording");
        if Arc::strong_count(&supervisor) == 1 {
            lock(&supervisor).run(false);
        }
    }
    let mut received = iter::from_fn(|| if left.is_err() { replies.recv().ok() } else { replies.try_recv().ok() });
    let Some(ending) = received.find_map(|reply| if let Reply::Ended(ending) = reply { Some(ending) } else { None })
    else {
        return leave_running(args, launch, recording, left.ok());
    };
    let mut rest = iter::from_fn(|| replies.recv_timeout(REPLY_TIMEOUT).ok()).take_while(|reply| !is_loss(reply));
    let status = conclude(args, launch, recording, ending.status as u8, &mut rest);
    if left.is_ok_and(|left| left.interrupted) && ending.signal == Some(libc::SIGINT) {
        pass_ctrl_c_to_the_shell();
    }
    status
}

fn is_loss(reply: &Reply) -> bool {
    matches!(reply, Reply::Failed { .. })
}

fn leave_running(args: &Args, launch: &Launch, recording: &Path, left: Option<Left>) -> u8 {
    name_crash_file(launch);
    if !left.is_some_and(|left| left.is_recording) {
        print_notice("the job goes on, but its collector was killed, so the recording ends early");
        return 1;
    }
    let unchecked = if args.budget.is_some() { "the budget has not been checked; " } else { "" };
    let back = format!("To return: vramscope replay {}", recording.display());
    print_notice(&format!("{unchecked}the job goes on, and so does its recording. {back}"));
    0
}

/// The screen took the Ctrl-C as a key. A shell leaves its loop only if it gets the signal, and we die of it.
fn pass_ctrl_c_to_the_shell() {
    if tcgetpgrp(io::stdout()) == Ok(getpgrp()) {
        let _ = killpg(getpgrp(), Signal::SIGINT);
    }
    signals::take_default_action(libc::SIGINT);
}

/// Passes signals on to the job, and the collector's replies on to the main thread.
struct Supervisor {
    pid: u32,
    /// `None` once the collector has gone.
    control: Option<Channel>,
    relay: Relay,
    feed: Feed,
    closer: Closer,
    sender: mpsc::Sender<Reply>,
    has_ended: bool,
    /// The collector has said all that we wait for, or has gone.
    is_done: bool,
}

impl Supervisor {
    /// With a screen it never returns, since a signal must close the screen also after the job has ended.
    fn run(&mut self, has_screen: bool) {
        let mut is_asked_to_end = false;
        loop {
            for change in job::changes(self.pid) {
                if let Change::Ended(ending) = change {
                    self.handle(Reply::Ended(ending));
                }
            }
            while let Some(signal) = self.relay.next_due(self.pid) {
                is_asked_to_end |= matches!(signal.number, libc::SIGTERM | libc::SIGINT | libc::SIGQUIT);
                if !signal.has_reached_job && !self.has_ended {
                    signal.send_to(self.pid);
                }
            }
            if self.has_ended && is_asked_to_end {
                self.closer.close();
            }
            if self.has_ended && self.is_done && !has_screen {
                return;
            }
            let has_reply = match self.control.as_ref().map(Channel::descriptor) {
                Some(None) => true,
                descriptor => self.relay.wait(None, descriptor.flatten()),
            };
            if has_reply {
                match self.control.as_mut().and_then(Channel::receive) {
                    Some(reply) => self.handle(reply),
                    None => self.lose_collector(),
                }
            }
        }
    }

    fn handle(&mut self, reply: Reply) {
        match &reply {
            Reply::Ended(_) => self.has_ended = true,
            Reply::Finished(_) => self.is_done = true,
            Reply::Trouble(error) => {
                let text = format!("The recording cannot be written, so this screen is out of date: {error}.");
                self.feed.notice("record", text);
            }
            _ => {}
        }
        let is_last = self.has_ended && self.control.is_none();
        let _ = self.sender.send(reply);
        if is_last {
            self.lose_collector();
        }
    }

    /// Tells the main thread not to wait for the summary.
    fn lose_collector(&mut self) {
        (self.control, self.is_done) = (None, true);
        let _ = self.sender.send(Reply::Failed { text: "the collector has gone".into(), status: 1 });
    }
}
