//! The `shortlist` command.

fn main() -> std::process::ExitCode {
    shortlist::run()
}
