//! Assembly that is never run here, but is copied into the job.

/// Defines `fn $name() -> &'static [u8]`, which gives the assembled bytes of the processor's `$name.s`. The label `2`
/// is at their start.
macro_rules! machine_code {
    ($name:ident, $($operand:ident = $value:expr,)*) => {
        std::arch::global_asm!(
            ".pushsection .rodata",
            ".balign 8",
            concat!(".globl vramscope_", stringify!($name), "_start, vramscope_", stringify!($name), "_end"),
            concat!(".hidden vramscope_", stringify!($name), "_start, vramscope_", stringify!($name), "_end"),
            concat!("vramscope_", stringify!($name), "_start:"),
            "2:",
            #[cfg(target_arch = "x86_64")]
            include_str!(concat!("processor/x86_64/", stringify!($name), ".s")),
            #[cfg(target_arch = "aarch64")]
            include_str!(concat!("processor/aarch64/", stringify!($name), ".s")),
            concat!("vramscope_", stringify!($name), "_end:"),
            ".popsection",
            $($operand = const $value,)*
        );

        fn $name() -> &'static [u8] {
            unsafe extern "C" {
                #[link_name = concat!("vramscope_", stringify!($name), "_start")]
                static START: u8;
                #[link_name = concat!("vramscope_", stringify!($name), "_end")]
                static END: u8;
            }
            let (start, end) = (&raw const START, &raw const END);
            // SAFETY: the two labels enclose read-only bytes of this program.
            unsafe { std::slice::from_raw_parts(start, end.addr() - start.addr()) }
        }
    };
}
pub(super) use machine_code;
