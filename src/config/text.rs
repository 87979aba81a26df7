//! Parses a file's bytes into keys: encodings, TOML syntax and `${VAR}`. Errors quote no secret.

use std::borrow::Cow;

use anyhow::{Result, anyhow};

use super::Environment;
use super::error::invalid;
use super::file::File;
use super::variables::Variable;
use crate::model::secrets::shown;
use crate::model::text::closest;

pub fn read(bytes: &[u8], variables: &[Variable], environment: Environment) -> Result<File> {
    let text = decode(bytes)?;
    let mut root: toml::Table = text.parse().map_err(|error| syntax_error(&text, &error))?;
    root.iter_mut().try_for_each(|(key, value)| expand_all(value, key, environment))?;
    variables.iter().try_for_each(|variable| variable.apply(&mut root))?;
    serde_path_to_error::deserialize(toml::Value::Table(root)).map_err(|error| {
        invalid!(shown(&error.path().to_string()), "{}", explain(error.inner().message()))
    })
}

pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    anyhow::ensure!(!is_malformed, "the file is not UTF-8 text: save it as UTF-8");
    Ok(text)
}

/// Describes a TOML syntax error. The parser's own report quotes the line, which may hold a
/// password.
fn syntax_error(text: &str, error: &toml::de::Error) -> anyhow::Error {
    let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
    let number = before.matches('\n').count();
    let line = text.lines().nth(number).unwrap_or_default();
    let remedy = if line.contains('\\') {
        "put text that has a backslash in 'single quotes'"
    } else if line.contains(['“', '”', '‘', '’', '\u{a0}']) {
        "retype its curly quotes and non-breaking spaces as plain ones"
    } else {
        "write each setting once, as key = \"value\""
    };
    anyhow!("line {}: {}; {remedy}", number + 1, error.message().trim().replace('\n', ", "))
}

/// Rewrites serde's message so that it names the remedy.
fn explain(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    if message.starts_with("unknown field") {
        let unknown = quoted.next().unwrap_or_default().to_lowercase();
        let known: Vec<&str> = quoted.collect();
        match closest(&unknown, known.iter().copied()) {
            Some(key) => format!("unknown key; did you mean `{key}`?"),
            None => format!("unknown key; the keys here are {}", known.join(", ")),
        }
    } else if message.starts_with("missing field") {
        format!("the key `{}` is missing: add it", quoted.next().unwrap_or_default())
    } else if message.starts_with("invalid type: map, expected a sequence") {
        "there can be several of these: write the heading in [[double brackets]]".to_owned()
    } else if let Some((_, expected)) = message.rsplit_once(", expected ") {
        // Drop the first half of the message, which quotes the value.
        let is_section = expected.starts_with("struct");
        format!("this must be {}", if is_section { "a [section] of keys" } else { expected.trim() })
    } else {
        message.trim().to_owned()
    }
}

fn expand_all(value: &mut toml::Value, path: &str, environment: Environment) -> Result<()> {
    match value {
        toml::Value::String(text) => {
            *text =
                expand(text, environment).map_err(|problem| invalid!(shown(path), "{problem}"))?;
        }
        toml::Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                expand_all(item, &format!("{path}[{index}]"), environment)?;
            }
        }
        toml::Value::Table(table) => {
            for (key, item) in table {
                expand_all(item, &format!("{path}.{key}"), environment)?;
            }
        }
        _ => {}
    }
    Ok(())
}

/// Replaces `${VAR}` and `${VAR:-default}`. `$${` is a literal `${`, and any other `$` is itself.
fn expand(text: &str, environment: Environment) -> Result<String, String> {
    let mut expanded = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            expanded += before;
            expanded += "${";
            rest = after;
            continue;
        }
        let malformed = "`${` must start a reference such as ${NAME}; write `$${` for the characters themselves";
        let (reference, after) = after.split_once('}').ok_or(malformed)?;
        let (name, default) =
            reference.split_once(":-").map_or((reference, None), |(n, d)| (n, Some(d)));
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            return Err(malformed.to_owned());
        }
        let value = environment(name).filter(|value| !value.is_empty() || default.is_none());
        let unset = || {
            // Amid other text, a name that is not in capitals may be a part of a password.
            if text != format!("${{{name}}}") && name.contains(char::is_lowercase) {
                return "a `${…}` here names an environment variable that is not set: set it, or write `$${` for the characters themselves".to_owned();
            }
            format!(
                "the environment variable {name} is not set: set it, or give a default as ${{{name}:-value}}"
            )
        };
        expanded += before;
        expanded += value.as_deref().or(default).ok_or_else(unset)?;
        rest = after;
    }
    Ok(expanded + rest)
}
