fn main() -> std::process::ExitCode {
    dice_cli::dice()
}
