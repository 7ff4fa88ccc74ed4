//! The flags that say what to watch, which every watching command takes.

use std::fmt;

use anyhow::ensure;
use nix::{
    errno::Errno,
    sys::signal::kill,
    unistd::{Pid, User},
};

use crate::{model::units::Time, source::Filter};

const SHORTEST_INTERVAL: Time = Time::millis(1);
const LONGEST_INTERVAL: Time = Time::seconds(60);

#[derive(Clone, Debug, clap::Args, serde::Serialize, serde::Deserialize)]
pub struct Filters {
    /// Only these processes and their children, whether or not they use a GPU
    #[arg(short = 'p', long = "pid", value_name = "PID", num_args = 1.., value_delimiter = ',')]
    #[arg(value_parser = super::pid_parser())]
    pub pids: Vec<u32>,
    /// Only the processes of these users, by name or number
    #[arg(short = 'u', long = "user", value_name = "USER", num_args = 1.., value_delimiter = ',')]
    pub users: Vec<String>,
    /// Only these GPUs, numbered as in nvidia-smi
    #[arg(short = 'o', long = "only", value_name = "GPU", num_args = 1.., value_delimiter = ',')]
    pub gpus: Vec<u32>,
    /// The time between readings
    #[arg(long, value_name = "TIME", default_value = "10ms", value_parser = interval)]
    pub interval: Time,
}

fn interval(text: &str) -> Result<Time, String> {
    let within = |interval: &Time| (SHORTEST_INTERVAL..=LONGEST_INTERVAL).contains(interval);
    Some(text.parse()?).filter(within).ok_or_else(|| "it must be from 1ms to 60s".into())
}

impl Filters {
    /// Refuses a process or a user that does not exist.
    pub fn checked(&self) -> anyhow::Result<Filter> {
        for &pid in &self.pids {
            let exists = kill(Pid::from_raw(pid as i32), None) != Err(Errno::ESRCH);
            ensure!(exists, "there is no process {pid}; `vramscope --once` lists those that use a GPU");
        }
        for user in &self.users {
            let exists = user.parse::<u32>().is_ok() || !matches!(User::from_name(user), Ok(None));
            ensure!(exists, "there is no user {user:?}; give a login name or a number");
        }
        Ok(Filter { pids: self.pids.clone(), users: self.users.clone(), gpus: self.gpus.clone(), job_mark: None })
    }
}

/// The one mistake in a filter that shows only once the driver has started.
#[derive(Debug)]
pub struct NoSuchGpu(pub String);

impl fmt::Display for NoSuchGpu {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}
