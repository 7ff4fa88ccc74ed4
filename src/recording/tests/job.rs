//! A simulated busy training job: each second 80 GPU samples, 20 host samples, 5 loads and two full details.

use crate::model::{
    bands::{Band, Bands, RankInUse},
    record::{
        Block, Detail, Device, Exit, Failure, Line, Load, Memory, Moment, MomentKind, Origin, Owner, Place, Process,
        ProcessId, Record, Sample, Series,
    },
    units::{Bytes, Time},
};

pub const GPU: Series = Series { process: ProcessId(0), memory: Memory::Gpu(0) };
const STEP: Time = Time(12_500);
const OWNERS: usize = 20;
const LINES: usize = 24;
/// These lines hold activations: their sizes and blocks differ in every detail. The rest repeat.
const BUSY_LINES: usize = 8;

pub struct Job {
    random: u64,
    /// On average, the seconds between marks, failures and short-lived processes.
    calm: u64,
    next_id: u32,
    pool: Bytes,
    details: [Detail; 2],
    pub peak: Sample,
    /// Since the last mark.
    most_in_use: RankInUse,
    pub marks: usize,
}

impl Job {
    pub fn steady() -> Self {
        Self::steady_with_seed(1)
    }

    pub fn steady_with_seed(seed: u64) -> Self {
        Self { calm: 600, ..Self::eventful(seed) }
    }

    pub fn eventful(seed: u64) -> Self {
        let details = [GPU.memory, Memory::Host].map(template);
        Self {
            random: seed,
            calm: 15,
            next_id: 1,
            pool: Bytes::gib(8),
            details,
            peak: Sample::default(),
            most_in_use: None,
            marks: 0,
        }
    }

    pub fn lasting(mut self, length: Time) -> Vec<Record> {
        let mut all = Vec::new();
        self.run(length, &mut |record| all.push(record));
        all
    }

    pub fn run(&mut self, length: Time, each: &mut dyn FnMut(Record)) {
        each(Record::Start(Origin { host: "simulated".into(), ..Origin::default() }));
        each(Record::Device(Device { name: "simulated".into(), total: Some(Bytes::gib(80)), ..Device::default() }));
        each(process(GPU.process));
        for step in 0..length.0 / STEP.0 {
            let time = Time(step * STEP.0 + self.below(STEP.0));
            self.gpu_step(time, each);
            if step % 4 == 0 {
                let heap = Bytes::mib(900) + Bytes(self.below(20_000) << 12);
                each(Record::Sample(self.set(1, time, heap, Bytes::mib(50))));
            }
            if step % 16 == 0 {
                let (used, busy) = (Some(self.details[0].sample.bands.total()), Some(self.below(100) as u8));
                each(Record::Load(Load { time, used, busy, ..Load::default() }));
            }
            if step % 80 == 79 {
                self.second(time, each);
            }
        }
        let exit = MomentKind::Exit(Exit { status: Some(0), oom_killed: false });
        each(Record::Moment(Moment { time: length, process: Some(GPU.process), kind: exit }));
        each(Record::End(length));
    }

    fn gpu_step(&mut self, time: Time, each: &mut dyn FnMut(Record)) {
        let spike = if self.below(self.calm * 80) == 0 { Bytes::mib(2 * self.below(10_000)) } else { Bytes::ZERO };
        let live = Bytes(self.below(self.pool.0 >> 9) << 9);
        let sample = self.set(0, time, live + spike, self.pool - live);
        each(Record::Sample(sample));
        let is_peak = sample.bands.rank() > self.peak.bands.rank();
        if is_peak {
            self.peak = sample;
        }
        if is_peak || sample.bands.rank_in_use() > self.most_in_use {
            self.most_in_use = self.most_in_use.max(sample.bands.rank_in_use());
            each(Record::Peak(Box::new(self.detail(0, time))));
        }
    }

    fn second(&mut self, time: Time, each: &mut dyn FnMut(Record)) {
        for memory in 0..2 {
            each(Record::Detail(Box::new(self.detail(memory, time))));
        }
        let moment = |process, kind| Record::Moment(Moment { time, process: Some(process), kind });
        if self.below(self.calm) == 0 {
            self.marks += 1;
            self.most_in_use = self.details[0].sample.bands.rank_in_use();
            each(moment(GPU.process, MomentKind::Mark(format!("epoch {}", self.marks))));
        }
        if self.below(self.calm * 2) == 0 {
            let failure =
                Failure { memory: GPU.memory, asked: Bytes::gib(90), by: "PyTorch".into(), ..Failure::default() };
            each(moment(GPU.process, MomentKind::Failure(failure)));
            each(moment(GPU.process, MomentKind::Label { memory: GPU.memory, text: "cache emptied".into() }));
        }
        if self.below(self.calm) == 0 {
            let id = ProcessId(self.next_id);
            self.next_id += 1;
            each(process(id));
            for bytes in [Bytes::mib(40), Bytes::ZERO] {
                let (series, bands) =
                    (Series { process: id, memory: Memory::Host }, Bands::only(Band::Unattributed, bytes));
                let sample = Sample { time, series, bands, ..Sample::default() };
                each(Record::Detail(Box::new(Detail { sample, ..Detail::default() })));
            }
            each(moment(id, MomentKind::Exit(Exit::default())));
        }
        each(Record::Tick(time));
    }

    fn set(&mut self, memory: usize, time: Time, workspace: Bytes, cached: Bytes) -> Sample {
        let sample = &mut self.details[memory].sample;
        sample.time = time;
        sample.bands = Bands::new([Bytes::mib(610), Bytes::mib(198), Bytes::gib(2), workspace, cached, Bytes::ZERO]);
        *sample
    }

    fn detail(&mut self, memory: usize, time: Time) -> Detail {
        let mut detail = self.details[memory].clone();
        for owner in &mut detail.owners {
            owner.bytes = Bytes(detail.sample.bands.get(owner.band).0 / 4);
        }
        for line in detail.lines.iter_mut().take(if memory == 0 { BUSY_LINES } else { 2 }) {
            line.bytes = Bytes(self.below(1 << 20) << 9);
            line.inner.iter_mut().for_each(|(_, bytes)| *bytes = Bytes::mib(self.below(64)));
            line.blocks.iter_mut().for_each(|block| block.born = time - Time(self.below(100_000)));
        }
        detail
    }

    fn below(&mut self, limit: u64) -> u64 {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.random >> 24) % limit
    }
}

fn process(id: ProcessId) -> Record {
    let command = "python train.py --config configs/large.yaml".into();
    Record::Process(
        id,
        Box::new(Process { pid: 100 + id.0, command, traced: true, of_job: true, ..Process::default() }),
    )
}

fn template(memory: Memory) -> Detail {
    let place = |folder: &str, index: usize| Place {
        file: format!("{folder}/module_{}.py", index * 7 % 23),
        line: (index * 131 % 900) as u32 + 1,
        function: format!("forward_{}", index % 9),
        ..Place::default()
    };
    let parts = if memory == Memory::Host { 0 } else { 4 };
    let line = |index: usize| {
        let size = |part: usize| Bytes(((index * 7919 + part * 104_729) as u64) << 9);
        let inner =
            (0..parts).map(|part| (place("/env/lib/python3.12/site-packages/torch/nn", index * 4 + part), size(part)));
        let blocks =
            (0..parts).map(|part| Block { bytes: size(part), born: Time(size(part).0), owner: "forward".into() });
        Line {
            place: place("/home/dev/project", index),
            bytes: size(9),
            inner: inner.collect(),
            blocks: blocks.collect(),
            ..Line::default()
        }
    };
    let owner = |index: usize| Owner { band: Band::ALL[index / 4], name: format!("owner {index}"), bytes: Bytes::ZERO };
    Detail {
        sample: Sample { series: Series { memory, ..GPU }, ..Sample::default() },
        owners: (0..OWNERS).map(owner).collect(),
        lines: (0..LINES).map(line).collect(),
        ..Detail::default()
    }
}
