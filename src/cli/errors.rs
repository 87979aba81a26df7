//! Prints the error that ends a command, without any secret that was typed in the wrong place.

use clap::error::{ContextKind, ContextValue, ErrorKind};

use crate::model::secrets::{HIDDEN, hide_secrets, may_hold_secret};
use crate::model::text::printable;

pub fn print(error: &anyhow::Error) {
    eprintln!("error: {}", describe(error));
}

pub fn describe(error: &anyhow::Error) -> String {
    printable(&hide_secrets(&format!("{error:#}"), typed_values().iter().map(String::as_str)))
}

/// Prints a clap error with secrets hidden, and exits. clap reports help and version as errors too.
pub fn exit_with_usage(error: &clap::Error) -> ! {
    if error.use_stderr() {
        let typed = typed_values();
        let original = error.to_string();
        let mut message = original.clone();
        if let Some(stray) = unexpected_argument(error).filter(|_| gives_secret(&typed)) {
            // The shell splits a password that has a space, and clap would then quote the second
            // half as an unexpected argument.
            message = message.replace(&format!("'{stray}'"), HIDDEN);
            message = message.replace(&format!("'-- {stray}'"), HIDDEN);
        }
        message = hide_secrets(&message, typed.iter().map(String::as_str));
        if message != original {
            eprint!("{message}");
            std::process::exit(error.exit_code());
        }
    }
    error.exit()
}

/// Returns the argument that clap did not expect, unless it looks like a misspelt flag.
fn unexpected_argument(error: &clap::Error) -> Option<&str> {
    let context = match error.kind() {
        ErrorKind::UnknownArgument => ContextKind::InvalidArg,
        ErrorKind::InvalidSubcommand => ContextKind::InvalidSubcommand,
        _ => return None,
    };
    let ContextValue::String(stray) = error.get(context)? else { return None };
    let is_flag = stray.strip_prefix("--").is_some_and(|name| {
        name.chars().all(|character| character.is_ascii_lowercase() || character == '-')
    });
    (!is_flag).then_some(stray)
}

fn gives_secret(typed: &[String]) -> bool {
    typed.iter().any(|it| it.contains("://") || it.ends_with("-token") || may_hold_secret(it))
}

/// Everything that the user typed: the arguments, the values of `--flag=value`, and the values of
/// the `BROKERSCOPE_*` variables.
fn typed_values() -> Vec<String> {
    let mut values = Vec::new();
    for argument in std::env::args_os().skip(1) {
        let argument = argument.to_string_lossy();
        if let Some((_, value)) = argument.split_once('=').filter(|_| argument.starts_with("--")) {
            values.push(value.to_owned());
        }
        values.push(argument.into_owned());
    }
    let ours = std::env::vars_os()
        .filter(|(name, _)| name.as_encoded_bytes().starts_with(b"BROKERSCOPE_"));
    values.extend(ours.map(|(_, value)| value.to_string_lossy().into_owned()));
    values
}
