//! Sizes and times, and how they are read and written.

use std::{
    fmt,
    iter::Sum,
    ops::{Add, AddAssign, Sub, SubAssign},
    str::FromStr,
    time::Duration,
};

use serde::{Deserialize, Serialize};

/// A size. Arithmetic saturates, so no figure from a file or a job can overflow it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Bytes(pub u64);

/// Microseconds: a moment, counted from the start of a recording, or the span between two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Time(pub u64);

macro_rules! saturating_arithmetic {
    ($unit:ident) => {
        impl $unit {
            pub const ZERO: Self = Self(0);
        }
        impl Add for $unit {
            type Output = Self;
            fn add(self, other: Self) -> Self {
                Self(self.0.saturating_add(other.0))
            }
        }
        impl Sub for $unit {
            type Output = Self;
            fn sub(self, other: Self) -> Self {
                Self(self.0.saturating_sub(other.0))
            }
        }
        impl AddAssign for $unit {
            fn add_assign(&mut self, other: Self) {
                *self = *self + other;
            }
        }
        impl SubAssign for $unit {
            fn sub_assign(&mut self, other: Self) {
                *self = *self - other;
            }
        }
        impl Sum for $unit {
            fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
                parts.fold(Self::ZERO, Add::add)
            }
        }
    };
}
saturating_arithmetic!(Bytes);
saturating_arithmetic!(Time);

impl Bytes {
    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }

    pub const fn gib(count: u64) -> Self {
        Self(count << 30)
    }

    pub fn as_mib(self) -> f64 {
        self.0 as f64 / Self::mib(1).0 as f64
    }
}

/// Binary units, as in `nvidia-smi`: `610 MiB`, `3.5 GiB`.
impl fmt::Display for Bytes {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mib = self.as_mib();
        out.pad(&match self.0 {
            0..1024 => format!("{} B", self.0),
            _ if mib < 0.9995 => format!("{:.0} KiB", mib * 1024.0),
            _ if mib < 9.95 => format!("{mib:.1} MiB"),
            _ if mib < 1023.5 => format!("{mib:.0} MiB"),
            _ if mib < 1024.0 * 1024.0 => format!("{:.1} GiB", mib / 1024.0),
            _ => format!("{:.1} TiB", mib / 1024.0 / 1024.0),
        })
    }
}

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let scale = |unit: &str| match unit.to_ascii_lowercase().as_str() {
            "" | "b" => Some(1.0),
            "k" | "kb" | "kib" => Some(2f64.powi(10)),
            "m" | "mb" | "mib" => Some(2f64.powi(20)),
            "g" | "gb" | "gib" => Some(2f64.powi(30)),
            "t" | "tb" | "tib" => Some(2f64.powi(40)),
            _ => None,
        };
        quantity(text, scale).map(Self).ok_or_else(|| format!("{text:?} is not a size; write it like 512MiB or 8GiB"))
    }
}

impl Time {
    pub const MAX: Self = Self(u64::MAX);

    pub const fn millis(count: u64) -> Self {
        Self(count.saturating_mul(1_000))
    }

    pub const fn seconds(count: u64) -> Self {
        Self(count.saturating_mul(1_000_000))
    }

    pub fn as_seconds(self) -> f64 {
        self.0 as f64 / 1e6
    }

    /// For a forecast, in one unit: `~8 s`, `~35 min`, `~3 h`, `~2 days`.
    pub fn roughly(self) -> String {
        let seconds = self.as_seconds();
        let units = [(86_400.0, "days"), (3_600.0, "h"), (60.0, "min")];
        let (length, unit) = units.into_iter().find(|(length, _)| seconds >= 2.0 * length).unwrap_or((1.0, "s"));
        format!("~{:.0} {unit}", (seconds / length).max(1.0))
    }
}

impl From<Time> for Duration {
    fn from(time: Time) -> Self {
        Self::from_micros(time.0)
    }
}

/// `10 ms`, `4.2 s`, `3m 05s`, `2h 10m`, `3d 4h`.
impl fmt::Display for Time {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let whole = self.0 / 1_000_000;
        out.pad(&match whole {
            0 => format!("{} ms", self.0 / 1_000),
            1..60 => format!("{:.1} s", self.as_seconds()),
            60..3_600 => format!("{}m {:02}s", whole / 60, whole % 60),
            3_600..86_400 => format!("{}h {:02}m", whole / 3_600, whole / 60 % 60),
            _ => format!("{}d {}h", whole / 86_400, whole / 3_600 % 24),
        })
    }
}

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let scale = |unit: &str| match unit {
            "ms" => Some(1e3),
            "" | "s" => Some(1e6),
            "m" | "min" => Some(60e6),
            "h" => Some(3_600e6),
            "d" => Some(86_400e6),
            _ => None,
        };
        quantity(text, scale)
            .filter(|&micros| micros > 0)
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a length of time; write it like 10ms, 5s or 2h"))
    }
}

fn quantity(text: &str, scale: impl Fn(&str) -> Option<f64>) -> Option<u64> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let value = number.trim().parse::<f64>().ok()? * scale(unit)?;
    (0.0..u64::MAX as f64).contains(&value).then(|| value.round() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_round_into_the_next_unit() {
        let shown = [0, 1536, (1 << 20) - 1, 610 << 20, (1 << 30) - 1, 7 << 29].map(|n| Bytes(n).to_string());
        assert_eq!(shown, ["0 B", "2 KiB", "1.0 MiB", "610 MiB", "1.0 GiB", "3.5 GiB"]);
    }

    #[test]
    fn a_forecast_has_one_unit() {
        let shown = [0, 90, 2_072, 10_000, 200_000].map(|seconds| Time::seconds(seconds).roughly());
        assert_eq!(shown, ["~1 s", "~90 s", "~35 min", "~3 h", "~2 days"]);
    }

    #[test]
    fn quantities_parse_with_units_and_refuse_nonsense() {
        assert_eq!("1.5 GiB".parse(), Ok(Bytes::mib(1536)));
        assert_eq!("10ms".parse(), Ok(Time::millis(10)));
        for bad in ["", "-1GiB", "nan", "8 parsecs", "99999999999TiB"] {
            assert!(bad.parse::<Bytes>().is_err(), "{bad}");
        }
        assert!("0s".parse::<Time>().is_err());
    }
}
