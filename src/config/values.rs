//! Single values as people type them: durations, sizes and secrets.

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Deserializer, de};
use subtle::ConstantTimeEq;

use super::error::require;
use crate::model::TimeDelta;
use crate::model::secrets::may_hold_secret;
use crate::model::time_input::parse_duration;

/// Text that never shows in a log or an error.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Compares in constant time, so that timing does not reveal where the two differ.
    pub fn matches(&self, offered: &str) -> bool {
        self.0.as_bytes().ct_eq(offered.as_bytes()).into()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<secret>")
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // serde's own message would quote the value.
        let wrong_type = |_| de::Error::custom("this must be text: put it in quotes");
        String::deserialize(deserializer).map(Self).map_err(wrong_type)
    }
}

/// Refuses a URL or a file's text in the place of a path, since errors and logs repeat paths.
pub fn check_path(key: &str, path: Option<&Path>) -> anyhow::Result<()> {
    require!(
        path.is_none_or(|path| !is_no_path(&path.to_string_lossy())),
        key,
        "this must be the path of a file, not a URL or the file's text"
    );
    Ok(())
}

fn is_no_path(text: &str) -> bool {
    // A real path can look like a login, as C:\Users\me@work does.
    may_hold_secret(text)
        && !Path::new(text).parent().is_some_and(|it| it.is_absolute() && it.is_dir())
}

#[derive(Clone, Copy, Debug)]
pub struct Duration(pub TimeDelta);

impl<'de> Deserialize<'de> for Duration {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_duration(&as_text(deserializer)?).map(Self).map_err(de::Error::custom)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = as_text(deserializer)?;
        let size = text.trim().parse::<bytesize::ByteSize>().map_err(|_| {
            de::Error::custom(format!(
                "{text:?} is not a size: give one such as \"500MB\" or \"1GiB\""
            ))
        })?;
        Ok(Self(size.as_u64()))
    }
}

/// A whole number. It may be quoted, as it must be to come from `${VAR}`.
#[derive(Clone, Copy, Debug)]
pub struct Count(pub u32);

impl<'de> Deserialize<'de> for Count {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = as_text(deserializer)?;
        let problem = |_| de::Error::custom(format!("{text:?} is not a whole number of 0 or more"));
        text.trim().parse().map(Self).map_err(problem)
    }
}

/// True or false. It may be quoted, as it must be to come from `${VAR}`.
#[derive(Clone, Copy, Debug)]
pub struct Flag(pub bool);

impl<'de> Deserialize<'de> for Flag {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = as_text(deserializer)?;
        let problem = |_| de::Error::custom(format!("{text:?} is neither true nor false"));
        text.trim().to_lowercase().parse().map(Self).map_err(problem)
    }
}

/// A list of strings, or one string alone.
#[derive(Clone, Debug, Default)]
pub struct List(pub Vec<String>);

impl<'de> Deserialize<'de> for List {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let items = match toml::Value::deserialize(deserializer)? {
            toml::Value::Array(items) => items,
            single => vec![single],
        };
        let texts = items.iter().map(|item| item.as_str().map(|text| text.trim().to_owned()));
        let problem =
            || de::Error::custom("this must be a list of quoted text, such as [\"a\", \"b\"]");
        texts.collect::<Option<_>>().map(Self).ok_or_else(problem)
    }
}

fn as_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => text,
        other => other.to_string(),
    })
}
