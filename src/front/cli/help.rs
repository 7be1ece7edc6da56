//! Keeps out of each command's help the common flags that do not affect it. It still accepts them, so that
//! one set of flags and variables serves every command.

use clap::{Arg, Command};

// A command with subcommands is affected by whatever affects one of them.
const READ_NO_SETTINGS: &str = "man, completions, bench report, bench import";
const RUN_THE_MODEL: &str = "ask, serve, bench, examples export, examples generate";
const SIZE_THE_MODEL: &str = "doctor, tune";
const ONLY_RANK: &str = "search, mcp, check";
/// `bench` measures only files of tools, and only a local model.
const SERVE_TOOLS: &str = "ask, serve, examples export, examples generate";
const MODELS: &str = "models pull, models list, models path";
const STORED: &str = "log, examples add, examples list, examples remove";

/// Flags, and the commands that they affect. A flag or a command that is not named here hides nothing.
const AFFECTED: &[(&str, &[&str])] = &[
    ("config", &[RUN_THE_MODEL, SIZE_THE_MODEL, ONLY_RANK, MODELS, STORED]),
    ("tools", &[RUN_THE_MODEL, ONLY_RANK, "log, examples add, doctor"]),
    ("examples overlay confirm-destructive always deny only-in toolset", &[RUN_THE_MODEL, ONLY_RANK]),
    ("values min-confidence", &["ask, serve, bench, examples export"]),
    ("budget", &["ask, serve, bench, examples export", ONLY_RANK]),
    ("top-k dense-weight", &["ask, serve, bench, examples export, search, mcp"]),
    ("sets", &["ask, serve, bench, search, mcp"]),
    ("rewrite recover", &["ask, serve, bench"]),
    ("strategy", &["ask, serve, bench, doctor"]),
    ("model device", &[RUN_THE_MODEL, SIZE_THE_MODEL, ONLY_RANK, MODELS]),
    ("fallback", &[RUN_THE_MODEL, "doctor, models pull, models list"]),
    ("fallback-below", &[RUN_THE_MODEL]),
    ("embedder", &[RUN_THE_MODEL, ONLY_RANK, "doctor, models pull, models list"]),
    ("adapter cpus nice", &[RUN_THE_MODEL, SIZE_THE_MODEL, ONLY_RANK]),
    ("threads ctx kv-type memory reserve sysfs-root", &[RUN_THE_MODEL, SIZE_THE_MODEL]),
    ("prefix-cache", &[RUN_THE_MODEL, "doctor"]),
    ("prefix-disk", &[SERVE_TOOLS, "doctor"]),
    ("mcp start-timeout", &[SERVE_TOOLS, ONLY_RANK]),
    ("execute allow call-timeout", &["ask, serve, mcp"]),
    ("max-steps max-result execute-timeout", &["ask, serve"]),
    ("upstream upstream-model upstream-key-file upstream-timeout", &[SERVE_TOOLS]),
];

pub fn with_flags_that_matter(root: Command) -> Command {
    let common: Vec<_> = root.get_arguments().filter(|flag| flag.is_global_set()).cloned().collect();
    root.mut_subcommands(|command| with_own_copies(command, "", &common))
}

/// clap hands a global flag down only to the commands that have no flag with the same id.
fn with_own_copies(command: Command, parent: &str, common: &[Arg]) -> Command {
    let path = format!("{parent} {}", command.get_name()).trim_start().to_owned();
    let copy = |flag: &Arg| {
        let is_shown = !flag.is_hide_set() && affects(flag.get_long().unwrap_or_default(), &path);
        flag.clone().hide(!is_shown)
    };
    let is_inherited = |flag: &&Arg| command.get_arguments().all(|own| own.get_id() != flag.get_id());
    let copies: Vec<_> = common.iter().filter(is_inherited).map(copy).collect();
    command.args(copies).mut_subcommands(|below| with_own_copies(below, &path, common))
}

fn affects(flag: &str, command: &str) -> bool {
    let is_among = |groups: &[&str]| {
        let mut commands = groups.iter().flat_map(|group| group.split(", "));
        commands.any(|named| named == command || named.split(' ').next() == Some(command))
    };
    if READ_NO_SETTINGS.split(", ").any(|named| named == command) {
        return false;
    }
    let is_known = AFFECTED.iter().any(|(_, commands)| is_among(commands));
    let row = AFFECTED.iter().find(|(flags, _)| flags.split(' ').any(|named| named == flag));
    !is_known || row.is_none_or(|(_, commands)| is_among(commands))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_or_a_command_that_the_table_lacks_is_shown() {
        assert!(affects("new-flag", "search") && affects("threads", "new-command"));
        assert!(!affects("threads", "search") && !affects("new-flag", "man"));
    }
}
