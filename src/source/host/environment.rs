//! What a process's environment says about it.

use std::collections::BTreeMap;

use crate::model::{
    pools::{POOLS, PoolRow},
    task::Task,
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

    pub fn task(&self) -> Option<Task> {
        Task::of(|name| self.get(name).map(str::to_owned))
    }

    /// Programs that a notebook starts inherit its name, but only the kernel stands for it.
    pub fn notebook(&self, command: &str) -> Option<String> {
        let path = self.get("JPY_SESSION_NAME").filter(|_| command.contains("kernel"))?;
        Some(file_name(path).to_owned())
    }
}
