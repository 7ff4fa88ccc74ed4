//! Works out which GPU each of a job's CUDA ordinals is, without asking CUDA.

use std::{cmp::Reverse, collections::BTreeMap};

use crate::model::{record::Device, units::Bytes};

/// What is known from outside about where a process's pools can be.
pub struct Placing<'a> {
    /// The devices that list the process, and what it holds on each.
    pub held: &'a BTreeMap<u32, Option<Bytes>>,
    /// The devices that are watched.
    pub devices: &'a BTreeMap<u32, Device>,
    /// How many the machine has.
    pub device_count: usize,
    pub visible_devices: Option<&'a str>,
    pub bus_order: bool,
}

impl Placing<'_> {
    /// NVML's index for each pool, given as `(ordinal, reserved)`, of a process that sees `visible` devices.
    ///
    /// Sizes come first, because a program can change `CUDA_VISIBLE_DEVICES` where we cannot see it.
    pub(super) fn devices_of(&self, pools: &[(usize, Bytes)], visible: usize) -> Option<BTreeMap<usize, u32>> {
        let sees_all = self.devices.len() == self.device_count || visible == 1;
        sees_all.then(|| self.by_size(pools)).flatten().or_else(|| self.by_environment(pools, visible))
    }

    fn fits(&self, device: u32, reserved: Bytes) -> bool {
        self.held.get(&device).is_some_and(|held| held.is_none_or(|held| reserved <= held))
    }

    /// Succeeds where the pools fit in one way only.
    fn by_size(&self, pools: &[(usize, Bytes)]) -> Option<BTreeMap<usize, u32>> {
        let mut pools = pools.to_vec();
        pools.sort_by_key(|&(_, reserved)| Reverse(reserved));
        let mut placed = BTreeMap::new();
        for (ordinal, reserved) in pools {
            let is_free = |device: &u32| !placed.values().any(|taken| taken == device);
            let mut room = self.held.keys().copied().filter(|device| is_free(device) && self.fits(*device, reserved));
            let (Some(device), None) = (room.next(), room.next()) else { return None };
            placed.insert(ordinal, device);
        }
        Some(placed)
    }

    fn by_environment(&self, pools: &[(usize, Bytes)], visible: usize) -> Option<BTreeMap<usize, u32>> {
        // CUDA puts the fastest first, so its numbers are NVML's only among equals, or when asked.
        let mut names = self.devices.values().map(|device| &device.name);
        let first = names.next();
        let same_numbers = self.bus_order || names.all(|name| Some(name) == first);
        let numbered = |index: u32| Some(index).filter(|_| same_numbers && (index as usize) < self.device_count);
        let named = |word: &str| match word.trim() {
            uuid if uuid.starts_with("GPU-") => {
                self.devices.values().find(|device| device.uuid.starts_with(uuid)).map(|device| device.index)
            }
            number => numbered(number.parse().ok()?),
        };
        let order: Vec<u32> = match self.visible_devices {
            Some(list) => list.split(',').map_while(named).collect(),
            None => (0..).map_while(numbered).collect(),
        };
        let place = |&(ordinal, reserved): &(usize, Bytes)| {
            let device = *order.get(ordinal).filter(|_| order.len() == visible)?;
            (self.fits(device, reserved) || !self.devices.contains_key(&device)).then_some((ordinal, device))
        };
        pools.iter().map(place).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two pools, of the given MiB, in a process that holds 1,000 MiB on GPU 0 and 5,000 on GPU 1.
    fn place(names: [&str; 2], visible_devices: Option<&str>, pools: [u64; 2]) -> Option<Vec<u32>> {
        let device = |index: u32| {
            let (name, uuid) = (names[index as usize].into(), format!("GPU-{index}abc"));
            (index, Device { index, uuid, name, ..Device::default() })
        };
        let held = [(0, Some(Bytes::mib(1000))), (1, Some(Bytes::mib(5000)))].into();
        let devices = [0, 1].map(device).into();
        let placing = Placing { held: &held, devices: &devices, device_count: 2, visible_devices, bus_order: false };
        let placed = placing.devices_of(&[(0, Bytes::mib(pools[0])), (1, Bytes::mib(pools[1]))], 2)?;
        Some(placed.into_values().collect())
    }

    #[test]
    fn sizes_outrank_an_environment_that_the_program_may_have_changed() {
        assert_eq!(place(["A", "A"], Some("0,1"), [4000, 200]), Some(vec![1, 0]));
    }

    #[test]
    fn the_environment_decides_where_sizes_cannot() {
        assert_eq!(place(["A", "A"], None, [20, 20]), Some(vec![0, 1]));
        assert_eq!(place(["A", "A"], Some("1, 0"), [20, 20]), Some(vec![1, 0]));
        assert_eq!(place(["A", "B"], Some("GPU-1a,GPU-0"), [20, 20]), Some(vec![1, 0]));
    }

    #[test]
    fn a_doubtful_match_is_not_made() {
        assert_eq!(place(["A", "B"], None, [20, 20]), None);
        assert_eq!(place(["A", "A"], Some("1"), [20, 20]), None);
        assert_eq!(place(["A", "A"], None, [9000, 20]), None);
    }
}
