//! Keys that are given as `BROKERSCOPE_SECTION_KEY`, so that a sidecar needs no file.

use super::error::invalid;
use anyhow::{Result, ensure};
use toml::{Table, Value};

const PREFIX: &str = "BROKERSCOPE_";
const SECTIONS: [&str; 6] = ["agent", "otlp", "safety", "console", "broker", "cluster"];

#[derive(Clone, Debug)]
pub struct Variable {
    name: String,
    section: &'static str,
    key: String,
    value: super::Secret,
}

impl Variable {
    /// Returns `None` if the variable is empty, or does not name a key of a known section.
    pub fn new(name: &str, value: &str) -> Option<Self> {
        let rest = name.strip_prefix(PREFIX)?.to_lowercase();
        let (section, key) = rest.split_once('_')?;
        let section = SECTIONS.into_iter().find(|known| *known == section)?;
        // Kubernetes and Docker set these for a service with a name such as brokerscope-cluster.
        let is_of_service = key.ends_with("service_host") || key.split('_').any(|it| it == "port");
        (!is_of_service && !value.is_empty()).then(|| Self {
            name: name.to_owned(),
            section,
            key: key.to_owned(),
            value: super::Secret::new(value),
        })
    }

    pub fn apply(&self, root: &mut Table) -> Result<()> {
        let text = self.value.expose();
        let list = |separators: &[char]| {
            text.split(separators).filter(|it| !it.is_empty()).collect::<Vec<_>>()
        };
        let mut table = self.table_in(root)?;
        let mut key = self.key.as_str();
        let mut value = Value::from(text);
        match key {
            // A raw password can have spaces, so the URL parser splits a list that has logins.
            "urls" if text.contains('@') => {}
            // One URL can have commas in it.
            "urls" => value = list(&[' ', '\n']).into(),
            "management_urls" | "stream_urls" => value = list(&[',', ' ', '\n']).into(),
            "vhosts" => value = list(&[',', '\n']).into(),
            "dlq" => {
                let section =
                    |queue: &str| Table::from_iter([("queue".into(), queue.trim().into())]);
                value = list(&[',']).into_iter().map(section).collect::<Vec<_>>().into();
            }
            _ => {}
        }
        for name in ["tls", "oauth"] {
            if let Some(inner) = key.strip_prefix(name).and_then(|rest| rest.strip_prefix('_')) {
                table = subtable(table, name)?;
                key = inner;
            }
        }
        // A variable overrides the file, also where that gives the same secret in the other form.
        match key {
            "password" | "client_secret" => drop(table.remove(&format!("{key}_file"))),
            "password_file" | "client_secret_file" => {
                table.remove(key.trim_end_matches("_file"));
            }
            _ => {}
        }
        table.insert(key.to_owned(), value);
        Ok(())
    }

    fn table_in<'a>(&self, root: &'a mut Table) -> Result<&'a mut Table> {
        if self.section != "broker" {
            return subtable(root, self.section);
        }
        let brokers = root.entry("broker").or_insert_with(|| vec![Table::new()].into());
        let brokers = brokers
            .as_array_mut()
            .ok_or_else(|| invalid!("broker", "write the heading in [[double brackets]]"))?;
        ensure!(
            brokers.len() == 1,
            "{} cannot tell which of the file's brokers it means: write ${{VARIABLE}} in the file instead",
            self.name
        );
        brokers[0]
            .as_table_mut()
            .ok_or_else(|| invalid!("broker", "this must be a [[section]] of keys"))
    }

    /// The variable's name, if it sets the key at `path`.
    pub fn name_if_it_sets(&self, path: &str) -> Option<&str> {
        let path = path.replace("[0]", "").replace('.', "_");
        (path == format!("{}_{}", self.section, self.key)).then_some(&self.name)
    }
}

fn subtable<'a>(parent: &'a mut Table, key: &str) -> Result<&'a mut Table> {
    let value = parent.entry(key).or_insert_with(|| Table::new().into());
    value.as_table_mut().ok_or_else(|| invalid!(key, "this must be a [section] of keys"))
}
