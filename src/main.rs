fn main() -> std::process::ExitCode {
    vramscope::main()
}
