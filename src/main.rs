fn main() -> std::process::ExitCode {
    pgpin::cli::main()
}
