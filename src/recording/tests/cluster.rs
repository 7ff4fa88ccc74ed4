//! Writes the simulated recordings and streams that `tests/bench/cluster.py` measures, into `$BENCH_FOLDER`.

use std::{env, fs, path::PathBuf};

use super::job::Job;
use crate::{
    model::{
        record::{self, Memory, ProcessId, Record, Sample},
        task::Task,
        units::Time,
    },
    nodes::{Sender, hello},
    recording::{
        Writer,
        frame::{self, Piece, Scanner},
    },
    tui::Update,
};

const RANKS: u32 = 1_024;
const NODES: u32 = 64;
/// Each node has this many GPUs, and a rank on each.
const GPUS: u32 = 8;
/// So many ranks differ, and the others repeat them.
const VARIANTS: u32 = 8;

fn records_of(rank: u32, length: Time) -> Vec<Record> {
    let (gpu, task) = (rank % GPUS, Task { rank, count: Some(RANKS), launch: 1 });
    let mut records = Job::steady_with_seed((rank % VARIANTS).into()).lasting(length);
    records.retain(|record| !matches!(record, Record::Moment(moment) if moment.time < length));
    let place = |sample: &mut Sample| {
        sample.series.process = ProcessId(gpu);
        sample.series.memory = if sample.series.memory == Memory::Host { Memory::Host } else { Memory::Gpu(gpu) };
    };
    records.retain_mut(|record| {
        match record {
            Record::Start(origin) => {
                origin.host = format!("node-{:03}", rank / GPUS);
                origin.job = Some(record::Job { pid: 100 + gpu, task: Some(task), ..record::Job::default() });
            }
            Record::Device(device) => device.index = gpu,
            Record::Load(load) => load.device = gpu,
            Record::Process(ProcessId(1..), _) => return false,
            Record::Process(id, process) => {
                (*id, process.pid, process.rank, process.launch) = (ProcessId(gpu), 100 + gpu, Some(rank), Some(1));
            }
            Record::Detail(detail) | Record::Peak(detail) if detail.sample.series.process.0 > 0 => return false,
            Record::Detail(detail) | Record::Peak(detail) => place(&mut detail.sample),
            Record::Sample(sample) => place(sample),
            Record::Moment(moment) => moment.process = Some(ProcessId(gpu)),
            _ => {}
        }
        true
    });
    records
}

/// The frames of a recording's first segment, and those of the others.
fn segments(records: &[Record]) -> [Vec<u8>; 2] {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut writer = Writer::new(file.reopen().unwrap());
    for record in records {
        writer.write(record).unwrap();
    }
    writer.finish().unwrap();
    let (mut scanner, mut parts) = (Scanner::default(), [frame::file_header(), Vec::new()]);
    scanner.feed(&fs::read(file.path()).unwrap()).unwrap();
    while let Some(Piece::Frame(frame)) = scanner.next(true) {
        frame.encode(&mut parts[usize::from(frame.segment > 0)]);
    }
    parts
}

#[test]
#[ignore = "a benchmark"]
fn bench_write_cluster() {
    let folder = PathBuf::from(env::var_os("BENCH_FOLDER").unwrap());
    fs::create_dir_all(folder.join("job")).unwrap();
    // Only the first segment says whose recording it is, so the slow part is written once for each variant.
    let rests: Vec<_> = (0..VARIANTS).map(|rank| segments(&records_of(rank, Time::seconds(600)))[1].clone()).collect();
    for rank in 0..RANKS {
        let [first, _] = segments(&records_of(rank, Time::seconds(3)));
        let bytes = [first, rests[(rank % VARIANTS) as usize].clone()].concat();
        fs::write(folder.join(format!("job/rank{rank}.vrs")), bytes).unwrap();
    }
    for node in 0..NODES {
        let mut records: Vec<_> = (0..GPUS).flat_map(|gpu| records_of(node * GPUS + gpu, Time::seconds(50))).collect();
        records.retain(|record| !matches!(record, Record::End(_) | Record::Moment(_)));
        for record in &mut records {
            let Record::Start(origin) = record else { continue };
            origin.job = None;
        }
        let quarter = |record: &Record| record.time().map(|time| time.0 / 250_000);
        records.sort_by_key(quarter);
        // A node sends four messages a second.
        let mut text = (hello() + "\n").into_bytes();
        let mut sender = Sender::new(&mut text).unwrap();
        records
            .chunk_by(|a, b| quarter(a) == quarter(b))
            .for_each(|it| sender.send(&Update::Records(it.into())).unwrap());
        drop(sender);
        fs::write(folder.join(format!("node-{node:03}")), text).unwrap();
    }
    assert_eq!(fs::read_dir(folder.join("job")).unwrap().count(), RANKS as usize);
}
