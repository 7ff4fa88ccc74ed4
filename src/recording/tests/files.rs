//! Recordings as files: made, followed, and kept in the runs folder.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
};

use super::{Job, record};
use crate::{
    model::{
        record::{Exit, Moment, MomentKind, ProcessId, Record},
        units::{Bytes, Time},
    },
    recording::{Writer, follow, is_live, private_dir, runs::prune},
};

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

fn refusal(path: &Path, force: bool) -> String {
    format!("{:#}", Writer::create(path, force).err().unwrap())
}

#[test]
fn a_file_is_private_and_replaced_only_by_force_and_never_while_live() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.vrs");
    fs::write(&path, "precious").unwrap();
    assert!(refusal(&path, false).contains("--force"));
    assert_eq!(fs::read(&path).unwrap(), b"precious");

    let writer = Writer::create(&path, true).unwrap();
    assert!(mode(&path) == 0o600 && is_live(&path));
    assert!(refusal(&path, true).contains("another vramscope is writing it"));
    writer.finish().unwrap();
    assert!(!is_live(&path));
}

#[test]
fn a_follower_gets_what_was_written_before_and_after_it_came() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.vrs");
    let written = Job::eventful(1).lasting(Time::seconds(6));
    let mut writer = Writer::create(&path, false).unwrap();
    let (send, batches) = mpsc::channel();
    let mut followed = Vec::new();
    thread::scope(|scope| {
        for (index, part) in written.chunks(written.len() / 3).enumerate() {
            part.iter().try_for_each(|record| writer.write(record)).and_then(|()| writer.flush()).unwrap();
            if index == 0 {
                scope.spawn(|| follow(&path, |batch| send.send(batch).is_ok()).unwrap());
            }
            let expected = followed.len() + part.len();
            while followed.len() < expected {
                followed.extend(batches.recv().unwrap());
            }
        }
    });
    assert!(followed == written);
}

#[test]
fn a_follower_is_called_while_nothing_comes_and_returns_when_the_writer_is_gone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.vrs");
    let (mut writer, mut followed) = (Writer::create(&path, false).ok(), Vec::new());
    let each = |batch| {
        if let Some(mut writer) = writer.take() {
            writer.write(&Record::Tick(Time::seconds(1))).unwrap();
        }
        followed.extend(batch);
        true
    };
    follow(&path, each).unwrap();
    assert_eq!(followed, [Record::Tick(Time::seconds(1))]);
}

#[test]
fn a_folder_that_others_could_read_is_made_private() {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
    assert_eq!(private_dir(folder.path()).unwrap(), folder.path());
    assert_eq!(mode(folder.path()), 0o700);
}

#[test]
fn old_runs_go_first_failed_ones_last_and_live_ones_never() {
    let folder = tempfile::tempdir().unwrap();
    let name = |day: u32| folder.path().join(format!("host_202601{day:02}T000000.000Z_1.vrs"));
    let ending = |status| {
        let kind = MomentKind::Exit(Exit { status: Some(status), oom_killed: false });
        record(&[Record::Moment(Moment { time: Time(1), process: Some(ProcessId(0)), kind }), Record::End(Time(1))])
    };
    let _live = Writer::create(&name(1), false).unwrap();
    for (day, status) in [(2, 1), (3, 0), (5, 0), (6, 0)] {
        fs::write(name(day), ending(status)).unwrap();
        fs::write(name(day).with_extension("log"), "output").unwrap();
    }
    let saved = folder.path().join("saved.vrs");
    fs::write(&saved, ending(0)).unwrap();
    symlink(&saved, name(4)).unwrap();
    let left = || (1..7).filter(|&day| name(day).exists()).collect::<Vec<_>>();

    prune(folder.path(), 4, Bytes::gib(1));
    assert_eq!(left(), [1, 2, 5, 6]);
    prune(folder.path(), 50, Bytes(1));
    let mut files: Vec<PathBuf> = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    assert_eq!(files, [name(1), name(6).with_extension("log"), name(6), saved]);
}
