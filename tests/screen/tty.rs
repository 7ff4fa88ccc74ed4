//! A program on a pseudo-terminal, and the screen that it has drawn.

use std::{
    fs::File,
    io::{ErrorKind, Read, Write},
    num::NonZeroU16,
    os::{fd::BorrowedFd, unix::process::ExitStatusExt},
    process::ExitStatus,
    time::{Duration, Instant},
};

use nix::{
    poll::{PollFd, PollFlags, poll},
    sys::{
        signal::{Signal, kill},
        termios::{LocalFlags, tcgetattr},
    },
    unistd::Pid,
};
use portable_pty::{Child, CommandBuilder, MasterPty, PtySize, native_pty_system};

use crate::support::{BINARY, Sandbox, wait_for};

pub struct Tty {
    /// `None` after a hangup.
    master: Option<(Box<dyn MasterPty + Send>, File)>,
    child: Box<dyn Child + Send + Sync>,
    parser: vt100::Parser,
    /// All that the program has written.
    pub bytes: Vec<u8>,
    /// When the screen first had any text.
    pub first_output: Option<Instant>,
}

fn size(cols: u16, rows: u16) -> PtySize {
    PtySize { rows, cols, ..PtySize::default() }
}

/// The emulator cannot be as small as a terminal can.
fn emulated(columns: u16, rows: u16) -> (NonZeroU16, NonZeroU16) {
    (rows.max(24).try_into().unwrap(), columns.max(80).try_into().unwrap())
}

impl Tty {
    pub fn vramscope(sandbox: &Sandbox, args: &[&str]) -> Self {
        Self::start(sandbox, &[&[BINARY], args].concat(), (80, 24))
    }

    /// A shell script, in which `$V` is the binary.
    pub fn script(sandbox: &Sandbox, script: &str) -> Self {
        Self::start(sandbox, &["sh", "-c", script], (80, 24))
    }

    pub fn start(sandbox: &Sandbox, words: &[&str], (columns, rows): (u16, u16)) -> Self {
        let pair = native_pty_system().openpty(size(columns, rows)).unwrap();
        let mut command = CommandBuilder::from_argv(words.iter().map(Into::into).collect());
        command.env_clear();
        sandbox.environment().into_iter().for_each(|(name, value)| command.env(name, value));
        command.env("V", BINARY);
        command.cwd(sandbox.path(""));
        let child = pair.slave.spawn_command(command).unwrap();
        // SAFETY: the master is open, and stays so while its descriptor is duplicated.
        let file = unsafe { BorrowedFd::borrow_raw(pair.master.as_raw_fd().unwrap()) }.try_clone_to_owned().unwrap();
        let (rows, columns) = emulated(columns, rows);
        let parser = vt100::Parser::new(rows, columns, 0);
        Self { master: Some((pair.master, file.into())), child, parser, bytes: Vec::new(), first_output: None }
    }

    pub fn pid(&self) -> u32 {
        self.child.process_id().unwrap()
    }

    pub fn press(&mut self, keys: &str) {
        self.master.as_mut().unwrap().1.write_all(keys.as_bytes()).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub fn resize(&mut self, columns: u16, rows: u16) {
        self.read();
        let (height, width) = emulated(columns, rows);
        self.parser.screen_mut().set_size(height, width);
        self.master.as_ref().unwrap().0.resize(size(columns, rows)).unwrap();
    }

    pub fn hang_up(&mut self) {
        self.master = None;
    }

    /// Takes in what has been written, until there is a pause.
    pub fn read(&mut self) {
        let Some((_, file)) = &mut self.master else { return };
        let (mut chunk, began) = ([0; 8192], Instant::now());
        while began.elapsed() < Duration::from_secs(1)
            && poll(&mut [PollFd::new(std::os::fd::AsFd::as_fd(file), PollFlags::POLLIN)], 20u8).unwrap_or(0) > 0
        {
            match file.read(&mut chunk) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Ok(0) | Err(_) => return,
                Ok(count) => {
                    self.parser.process(&chunk[..count]);
                    self.bytes.extend(&chunk[..count]);
                    if self.first_output.is_none() && !self.parser.screen().contents().trim().is_empty() {
                        self.first_output = Some(Instant::now());
                    }
                }
            }
        }
    }

    pub fn screen(&self) -> &vt100::Screen {
        self.parser.screen()
    }

    pub fn text(&self) -> String {
        let rows = self.screen().rows(0, self.screen().size().1.get());
        rows.map(|row| row.trim_end().to_owned()).collect::<Vec<_>>().join("\n")
    }

    /// Whether the screen has these words, however they are spaced or wrapped.
    pub fn has(&self, words: &str) -> bool {
        self.text().split_whitespace().collect::<Vec<_>>().join(" ").contains(words)
    }

    #[track_caller]
    pub fn wait_until(&mut self, what: &str, check: impl Fn(&Self) -> bool) {
        wait_for(what, || {
            self.read();
            check(self).then_some(())
        });
    }

    #[track_caller]
    pub fn expect(&mut self, phrases: &[&str]) {
        self.wait_until(&format!("{phrases:?}"), |tty| phrases.iter().all(|words| tty.has(words)));
    }

    #[track_caller]
    pub fn exit(&mut self) -> ExitStatus {
        let status = wait_for("the program to exit", || {
            self.read();
            let child: &mut dyn Child = &mut *self.child;
            child.downcast_mut::<std::process::Child>().unwrap().try_wait().unwrap()
        });
        self.read();
        status
    }

    #[track_caller]
    pub fn quit(&mut self) {
        self.press("q");
        assert_eq!(self.exit().into_raw(), 0);
        assert!(self.is_restored());
    }

    /// In the modes that a shell expects.
    pub fn is_restored(&self) -> bool {
        let (screen, modes) = (self.screen(), tcgetattr(&self.master.as_ref().unwrap().1).unwrap().local_flags);
        modes.contains(LocalFlags::ICANON | LocalFlags::ECHO | LocalFlags::ISIG)
            && !screen.alternate_screen()
            && !screen.hide_cursor()
            && screen.mouse_protocol_mode() == vt100::MouseProtocolMode::None
    }
}

impl Drop for Tty {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the screen was:\n{}", self.text());
        }
        let child: &mut dyn Child = &mut *self.child;
        if let Some(child) = child.downcast_mut::<std::process::Child>() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
