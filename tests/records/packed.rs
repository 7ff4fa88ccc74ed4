//! Recordings, snapshots and logs that were packed with gzip.

use std::{fs, io::Write};

use flate2::{Compression, write::GzEncoder};

use crate::{
    pickles::made_up,
    story::{assert_says, training},
    support::{Sandbox, succeeded},
};

const LOG: &[u8] = b"[01/01/2024-10:00:00] [I] [TRT] Loaded engine size: 50 MiB\n";

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// From standard input, so that the file's name is no part of it.
fn report_of(sandbox: &Sandbox, bytes: &[u8]) -> String {
    fs::write(sandbox.path("input"), bytes).unwrap();
    succeeded(
        &sandbox.vramscope(&["report", "-"]).stdin(fs::File::open(sandbox.path("input")).unwrap()).output().unwrap(),
    )
}

#[test]
fn each_kind_reads_as_it_does_unpacked_also_in_several_members() {
    let sandbox = made_up("");
    for plain in [training(64).bytes(), fs::read(sandbox.path("a.pickle")).unwrap(), LOG.to_vec()] {
        let (expected, (first, second)) = (report_of(&sandbox, &plain), plain.split_at(2));
        assert_eq!(report_of(&sandbox, &gzip(&plain)), expected);
        assert_eq!(report_of(&sandbox, &[gzip(first), gzip(second)].concat()), expected);
    }
}

#[test]
fn replay_and_diff_read_them_too() {
    let sandbox = training(64).sandbox();
    fs::write(sandbox.path("a.vrs.gz"), gzip(&fs::read(sandbox.path("a.vrs")).unwrap())).unwrap();
    assert_eq!(sandbox.stdout(&["replay", "a.vrs.gz"]), sandbox.stdout(&["report", "a.vrs"]));
    let changes = |file: &str| sandbox.json(&["diff", "--json", &format!("{file}:peak"), file])["processes"].clone();
    assert_eq!(changes("a.vrs.gz"), changes("a.vrs"));
}

#[test]
fn a_packed_recording_that_is_cut_short_gives_what_it_has() {
    let packed = gzip(&training(64).bytes());
    assert_says(&report_of(&Sandbox::new(), &packed[..packed.len() / 2]), &["it was cut short", "Host: peak 760 MiB"]);
}

#[test]
fn a_packed_file_that_cannot_be_read_is_refused_by_its_cause() {
    let sandbox = made_up("");
    let mut wrong_sum = gzip(&fs::read(sandbox.path("a.pickle")).unwrap());
    let at = wrong_sum.len() - 6;
    wrong_sum[at] ^= 1;
    for (bytes, cause) in [
        (wrong_sum, "gzip stream is damaged"),
        (gzip(LOG)[..50].to_vec(), "gzip stream is cut short"),
        (gzip(&gzip(LOG)), "gzip twice"),
        (gzip(&vec![b' '; 1 << 20]).repeat(10_000), "over 400 times its size"),
        (zstd::encode_all(LOG, 1).unwrap(), "zstdcat"),
    ] {
        fs::write(sandbox.path("file"), bytes).unwrap();
        assert_says(&sandbox.failure(&["report", "file"]).1, &[cause]);
    }
}
