//! The messages that matter. Each application chooses its own prefix, so they are matched anywhere in a line.

use super::Source;
use crate::model::units::Bytes;

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    Loaded(Bytes),
    Deserialized(Bytes),
    ContextCreated(Bytes),
    Weights(Bytes),
    Persistent(Bytes),
    ContextPersistent(Bytes),
    Scratch(Bytes),
    Activation(Source, Bytes),
    BuilderPeak(Bytes),
    HostPeak,
    Generated,
    BuildEnd,
    Cublas,
    Cudnn,
    Device(String),
    EngineFile(String),
    /// Says only that TensorRT wrote this.
    Signature,
    Unreadable,
    EndsInFigure,
}

pub enum Rule {
    /// A size follows the words.
    Size(fn(Bytes) -> Message),
    /// A count of MiB follows the next `GPU`.
    GpuMib(fn(Bytes) -> Message),
    /// The rest of the line is a name.
    Name(fn(String) -> Message),
    Plain(Message),
}

pub const RULES: [(&str, Rule); 27] = [
    ("Loaded engine size:", Rule::Size(Message::Loaded)),
    ("Total Weights Memory:", Rule::Size(Message::Weights)),
    ("Total Device Persistent Memory:", Rule::Size(Message::Persistent)),
    ("Total per-runner device persistent memory is", Rule::Size(Message::ContextPersistent)),
    ("Total per-runner device memory is", Rule::Size(Message::ContextPersistent)),
    ("Allocated activation device memory of size", Rule::Size(|size| Message::Activation(Source::Allocated, size))),
    // Despite its name, this is the activation block.
    ("Allocated device scratch memory of size", Rule::Size(|size| Message::Activation(Source::Allocated, size))),
    ("Total Activation Memory:", Rule::Size(|size| Message::Activation(Source::Builder, size))),
    ("execution context with device memory size:", Rule::Size(|size| Message::Activation(Source::Rounded, size))),
    ("Total Scratch Memory:", Rule::Size(Message::Scratch)),
    ("Max Scratch Memory:", Rule::Size(Message::Scratch)),
    ("Peak memory usage of TRT CPU/GPU memory allocators:", Rule::GpuMib(Message::BuilderPeak)),
    ("TensorRT-managed allocation in engine deserialization:", Rule::GpuMib(Message::Deserialized)),
    ("TensorRT-managed allocation in IExecutionContext creation:", Rule::GpuMib(Message::ContextCreated)),
    ("Peak memory usage during Engine building", Rule::Plain(Message::HostPeak)),
    ("Engine generation completed", Rule::Plain(Message::Generated)),
    ("Builder end", Rule::Plain(Message::BuildEnd)),
    ("TensorRT-managed allocation in building engine", Rule::Plain(Message::BuildEnd)),
    ("Init cuBLAS/cuBLASLt:", Rule::Plain(Message::Cublas)),
    ("Init cuDNN:", Rule::Plain(Message::Cudnn)),
    ("Selected Device:", Rule::Name(Message::Device)),
    ("Save engine:", Rule::Name(Message::EngineFile)),
    ("Load engine:", Rule::Name(Message::EngineFile)),
    ("[TRT]", Rule::Plain(Message::Signature)),
    ("[TensorRT]", Rule::Plain(Message::Signature)),
    ("TensorRT.trtexec", Rule::Plain(Message::Signature)),
    ("[MemUsageChange]", Rule::Plain(Message::Signature)),
];

impl Rule {
    /// `rest` is what follows the rule's words on their line; `is_last`, that the input ends with it.
    pub fn apply(&self, rest: &[u8], is_last: bool, emit: &mut impl FnMut(Message)) {
        let text = || String::from_utf8_lossy(rest);
        let (figure, make) = match self {
            Self::Plain(message) => return emit(message.clone()),
            Self::Name(make) => {
                // In a log kept as JSON, a line ends with an escape and a quote.
                let text = text();
                let name = text.split('"').next().unwrap_or_default();
                let name = name.trim_end_matches("\\n").trim_end_matches("\\r").trim();
                if !name.is_empty() {
                    emit(make(name.into()));
                }
                return;
            }
            Self::Size(make) => (size(&text()), make),
            Self::GpuMib(make) => (gpu_mib(&text()), make),
        };
        match figure {
            Some((bytes, ends_line)) => {
                emit(make(bytes));
                if ends_line && is_last {
                    emit(Message::EndsInFigure);
                }
            }
            None => emit(Message::Unreadable),
        }
    }
}

/// Gives the size, and whether its digits are the last thing in `text`.
fn size(text: &str) -> Option<(Bytes, bool)> {
    let (digits, rest) = number(text)?;
    let unit = rest.trim_start();
    let unit = &unit[..unit.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(unit.len())];
    let bytes = match unit {
        "KiB" | "MiB" | "GiB" | "KB" | "MB" | "GB" => format!("{}{unit}", ungrouped(digits, ',')?).parse().ok()?,
        _ => Bytes(whole(digits)?),
    };
    Some((bytes, rest.is_empty()))
}

fn gpu_mib(text: &str) -> Option<(Bytes, bool)> {
    let (digits, rest) = number(text.split_once("GPU")?.1.trim_start().trim_start_matches('+'))?;
    Some((Bytes(whole(digits)?.checked_mul(1 << 20)?), rest.is_empty()))
}

fn number(text: &str) -> Option<(&str, &str)> {
    let text = text.trim_start();
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.' && c != ',').unwrap_or(text.len());
    let (digits, rest) = text.split_at(text[..end].trim_end_matches(['.', ',']).len());
    // Two threads sharing a stream can put one's timestamp straight after the other's figure.
    let runs_on = rest.starts_with(['-', '/', ':']) || rest.starts_with("e+");
    (!digits.is_empty() && !runs_on).then_some((digits, rest))
}

/// A program that has set a locale gets its thousands separator in TensorRT's figures.
fn whole(digits: &str) -> Option<u64> {
    ungrouped(digits, if digits.contains(',') { ',' } else { '.' })?.parse().ok()
}

fn ungrouped(digits: &str, separator: char) -> Option<String> {
    let is_group = |group: &str| group.split('.').next().is_some_and(|whole| whole.len() == 3);
    digits.split(separator).skip(1).all(is_group).then(|| digits.replace(separator, ""))
}
