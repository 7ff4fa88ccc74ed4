//! Gets a collector for a job that is already running: the one that it has, or else a new one.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    process::Stdio,
};

use anyhow::{Context, anyhow, bail};

use super::{
    connection::{CollectorClient, gone},
    launch::{self, AttachOrder, Launch, Reply},
    options::Options,
    requests::Request,
};
use crate::{
    attach::{self, Enter},
    model::units::Time,
    os::signals::Inherited,
    park,
    recording::runs::{self, Category},
};

/// How often the collector of an attach reads the driver and `/proc`.
pub const INTERVAL: Time = Time::millis(10);
/// An attach that nobody asked for by name ends after this long with no request and no screen on it.
const IDLE_TIMEOUT: Time = Time::seconds(600);
/// Sets another time in its place.
const IDLE_TIMEOUT_VARIABLE: &str = "VRAMSCOPE_IDLE_DETACH";

/// The flags of an attach. They apply only if a new collector is started.
#[derive(Default, clap::Args)]
pub struct AttachOptions {
    /// Record to this file, instead of the state folder
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
    /// Also save the raw events, for a bug report (JSON lines, compressed with zstd)
    #[arg(long, value_name = "FILE")]
    pub events: Option<PathBuf>,
    /// Replace files that exist
    #[arg(long)]
    pub force: bool,
    /// Detach after this long, such as 30s or 2h
    #[arg(long, value_name = "TIME")]
    pub duration: Option<Time>,
}

pub struct Attachment {
    /// It holds each request back until the job's older memory has been listed.
    pub collector: CollectorClient,
    /// This command started the collector, so its options apply.
    pub is_new: bool,
}

/// Attaches until the job ends, or for the duration that is given. A job that is traced already is left as it is.
pub fn attach(pid: u32, options: &AttachOptions) -> anyhow::Result<Attachment> {
    let order = AttachOrder { pid, duration: options.duration, category: Some(Category::Run), ..Default::default() };
    find_or_start(order, options)
}

/// For a command that needs the job traced only for its own purpose. An attach that it makes is temporary.
pub fn ensure_attached(pid: u32) -> anyhow::Result<CollectorClient> {
    let setting = env::var(IDLE_TIMEOUT_VARIABLE).ok().filter(|text| !text.is_empty());
    let timeout = setting.map_or(Ok(IDLE_TIMEOUT), |text| text.parse());
    let idle_timeout = Some(timeout.map_err(|error| anyhow!("{IDLE_TIMEOUT_VARIABLE}: {error}"))?);
    let order = AttachOrder { pid, idle_timeout, category: Some(Category::Automatic), ..Default::default() };
    Ok(find_or_start(order, &AttachOptions::default())?.collector)
}

/// Makes a temporary attach last until the job ends, and says whether there was one.
pub fn make_permanent(pid: u32) -> bool {
    let asked = CollectorClient::required(pid).and_then(|collector| collector.ask_for(&Request::MakePermanent));
    // A collector that is gone or stuck is reported by the request that follows this one.
    asked.inspect_err(|error| log::debug!("the attach was not made permanent: {error:#}")).unwrap_or(false)
}

/// For a process that has asked to be traced, and loads the tracer itself when `enter` tells it to.
pub fn invite(pid: u32, options: &AttachOptions, is_listed: bool, enter: &mut Enter) -> anyhow::Result<Attachment> {
    let category = is_listed.then_some(Category::Automatic);
    start(AttachOrder { pid, is_invited: true, category, ..Default::default() }, options, Some(enter))
}

fn find_or_start(order: AttachOrder, options: &AttachOptions) -> anyhow::Result<Attachment> {
    if let Ok(Some(collector)) = CollectorClient::of(order.pid) {
        return Ok(Attachment { collector, is_new: false });
    }
    // The collector checks too, but here a refusal can quote the user's own command. It also explains better than
    // `CollectorClient::of` why a process's memory map cannot be read.
    attach::check(order.pid)?;
    start(order, options, None)
}

fn start(order: AttachOrder, options: &AttachOptions, mut enter: Option<&mut Enter>) -> anyhow::Result<Attachment> {
    let (pid, AttachOptions { record, events, force, .. }) = (order.pid, options);
    park::ensure_not_parked(pid)?;
    let (record, events, command) = (record.clone(), events.clone(), command_line(pid));
    let launch = Launch {
        options: Options { record, events, force: *force, interval: INTERVAL, command },
        is_parent: false,
        attach: Some(order),
        budget: None,
        signals: Inherited::default(),
        crash_file: runs::crash_file_name(),
    };
    let mut control = launch::start_collector(&launch, Stdio::null())?;
    loop {
        match control.receive() {
            Some(Reply::Listening { socket, .. }) => {
                let collector = CollectorClient::at(&socket, pid).with_context(|| gone(pid))?;
                return Ok(Attachment { collector, is_new: true });
            }
            // Another command may have attached in the meantime.
            Some(Reply::Failed { text, .. }) => {
                return Ok(Attachment {
                    collector: CollectorClient::of(pid).ok().flatten().context(text)?,
                    is_new: false,
                });
            }
            Some(Reply::Load(argument)) if let Some(enter) = &mut enter => {
                control.send(&enter(c"vramscope_attach", &argument)?)?;
            }
            Some(_) => {}
            None => bail!("the collector ended before it had attached; `vramscope doctor` may say why"),
        }
    }
}

fn command_line(pid: u32) -> Vec<OsString> {
    let words = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    words.split(|&byte| byte == 0).filter(|word| !word.is_empty()).map(|word| OsStr::from_bytes(word).into()).collect()
}
