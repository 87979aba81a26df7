fn main() -> std::process::ExitCode {
    brokerscope::main()
}
