//! Where settings come from: a file or its text in a variable, and the environment.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail};

use super::error::Key;
use super::file::File;
use super::values::check_path;
use super::variables::Variable;
use super::{Config, Environment, Overrides, resolve, text};

const WHOLE_FILE: &str = "BROKERSCOPE_CONFIG_TOML";

#[derive(Default)]
pub struct Sources {
    pub bytes: Vec<u8>,
    /// The name of the file or variable that `bytes` came from, for error messages.
    pub name: Option<String>,
    pub environment: BTreeMap<String, String>,
}

impl Sources {
    pub fn gather(overrides: &Overrides) -> Result<Self> {
        let environment: BTreeMap<String, String> = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
            .collect();
        let inline = environment.get(WHOLE_FILE).filter(|text| !text.trim().is_empty());
        let (bytes, name) = match (&overrides.config_file, inline) {
            (None, None) => (Vec::new(), None),
            (None, Some(text)) => (text.clone().into_bytes(), Some(WHOLE_FILE.to_owned())),
            (Some(path), None) => {
                check_path("--config or BROKERSCOPE_CONFIG", Some(path)).map_err(|error| {
                    anyhow!(
                        "{error:#}; give a URL with --broker, and a file's text in {WHOLE_FILE}"
                    )
                })?;
                let shown = path.display();
                let unread = |error| anyhow!("cannot read {shown}: {error}; check --config");
                (std::fs::read(path).map_err(unread)?, Some(shown.to_string()))
            }
            (Some(_), Some(_)) => bail!("both a file and {WHOLE_FILE} are given: give only one"),
        };
        Ok(Self { bytes, name, environment })
    }

    pub fn resolve(&self, overrides: &Overrides) -> Result<Config> {
        self.read(|file, environment| resolve::resolve(file, overrides, environment))
    }

    /// Parses the settings and passes them to `resolve`. An error starts with the variable that
    /// caused it, or else with the file's name.
    pub fn read<T>(&self, resolve: impl FnOnce(File, Environment) -> Result<T>) -> Result<T> {
        let variables: Vec<_> = self
            .environment
            .iter()
            .filter_map(|(name, value)| Variable::new(name, value))
            .collect();
        let look_up = |name: &str| self.environment.get(name).cloned();
        let file = text::read(&self.bytes, &variables, &look_up);
        file.and_then(|file| resolve(file, &look_up)).map_err(|error| {
            let key = error.downcast_ref::<Key>();
            let variable =
                key.and_then(|Key(path)| variables.iter().find_map(|it| it.name_if_it_sets(path)));
            match variable.or(self.name.as_deref()) {
                Some(origin) => error.context(origin.to_owned()),
                None => error,
            }
        })
    }
}
