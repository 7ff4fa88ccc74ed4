//! What a context costs on each device: loads the stored figures for the ledger, and stores measured ones.

use std::collections::BTreeMap;

use crate::{
    model::{
        event::{Baseline, EventKind},
        record::Device,
    },
    probe::baseline,
};

/// By device index: the device, and the baseline that was last loaded or saved for it.
#[derive(Default)]
pub struct Baselines(BTreeMap<u32, (Device, Option<Baseline>)>);

impl Baselines {
    pub fn has_device(&self, index: u32) -> bool {
        self.0.contains_key(&index)
    }

    pub fn any_missing(&self) -> bool {
        self.0.values().any(|(_, known)| known.is_none())
    }

    /// If the event describes a device, gives the `Baseline` event to apply after it, where one is stored.
    pub fn load_for(&mut self, event: &EventKind) -> Option<EventKind> {
        let EventKind::Device(device) = event else { return None };
        let stored = baseline::load(&device.name, &device.driver);
        if stored.is_none() {
            log::debug!("no baseline is stored for {} with driver {}", device.name, device.driver);
        }
        self.0.insert(device.index, (device.clone(), stored));
        stored.map(|baseline| EventKind::Baseline { device: device.index, baseline })
    }

    /// Gives an event for each baseline that a probe or a traced run has stored since the last load.
    pub fn reload(&mut self) -> Vec<EventKind> {
        let changed = |(device, known): &mut (Device, Option<Baseline>)| {
            let baseline = baseline::load(&device.name, &device.driver)?;
            (known.replace(baseline) != Some(baseline))
                .then_some(EventKind::Baseline { device: device.index, baseline })
        };
        self.0.values_mut().filter_map(changed).collect()
    }

    /// Stores what a traced job measured, for devices that have no baseline, so that watching them needs no probe.
    pub fn save_missing(&mut self, measured: BTreeMap<u32, Baseline>) {
        for (index, measured) in measured {
            if let Some((device, known @ None)) = self.0.get_mut(&index) {
                *known = Some(measured);
                if baseline::load(&device.name, &device.driver).is_none()
                    && let Err(error) = baseline::save(&device.name, &device.driver, measured)
                {
                    log::warn!("the baseline of {} was not saved: {error:#}", device.name);
                }
            }
        }
    }
}
