//! What a process's environment says about it.

use std::collections::BTreeMap;

use crate::model::{
    pools::{POOLS, PoolRow},
    text::file_name,
};

/// The variables that a process was started with; none if we may not read them.
pub struct Environment(pub(super) String);

impl Environment {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0
            .split('\0')
            .find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
            .filter(|value| !value.is_empty())
    }

    pub fn first_of(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|name| self.get(name))
    }

    pub fn pool_settings(&self) -> BTreeMap<String, String> {
        let names = POOLS.iter().flat_map(PoolRow::variables);
        names.filter_map(|name| Some((name.to_owned(), self.get(name)?.to_owned()))).collect()
    }

    pub fn rank(&self) -> Option<u32> {
        let slurm = || self.get("SLURM_PROCID").filter(|_| self.get("SLURM_NTASKS").is_some_and(|tasks| tasks != "1"));
        let launcher = self.first_of(&["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK"]);
        launcher.or_else(slurm)?.parse().ok()
    }

    /// Programs that a notebook starts inherit its name, but only the kernel stands for it.
    pub fn notebook(&self, command: &str) -> Option<String> {
        let path = self.get("JPY_SESSION_NAME").filter(|_| command.contains("kernel"))?;
        Some(file_name(path).to_owned())
    }
}
