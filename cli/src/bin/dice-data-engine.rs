fn main() -> std::process::ExitCode {
    dice_cli::data_engine()
}
