//! How the agent logs in: mostly with a user and a password, which may be in a file that changes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow};

use super::error::invalid;
use super::{Live, Secret, file, text};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LoginMethod {
    #[default]
    Password,
    /// The client certificate in the section's `tls`.
    Certificate,
    /// A token from the section's [`TokenSource`](super::TokenSource).
    Token,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Login {
    pub method: LoginMethod,
    pub user: Option<String>,
    pub password: Option<Secret>,
    /// Where `password` was read from.
    pub password_file: Option<PathBuf>,
}

impl Login {
    pub fn new(user: Option<String>, password: Option<Secret>) -> Self {
        Self { user, password, ..Self::default() }
    }

    pub(super) fn by(method: LoginMethod) -> Self {
        Self { method, ..Self::default() }
    }

    pub(super) fn of_section(section: &file::Broker) -> Result<Self> {
        let password = match (&section.password, &section.password_file) {
            (Some(_), Some(_)) => {
                return Err(invalid!("password_file", "`password` is set too: keep one of them"));
            }
            (None, Some(path)) => Some(read_named_secret("password_file", path)?),
            (password, None) => password.clone(),
        };
        Ok(Self {
            method: LoginMethod::Password,
            user: section.user.clone(),
            password,
            password_file: section.password_file.clone(),
        })
    }

    /// Takes the user and the password from `other`, each only if it is missing here.
    pub(super) fn or(self, other: &Self) -> Self {
        let user = self.user.clone().or(other.user.clone());
        Self { user, ..if self.password.is_some() { self } else { other.clone() } }
    }
}

/// Reads the file that the key `key` names.
pub(super) fn read_named_secret(key: &str, path: &Path) -> Result<Secret> {
    read_secret(path).map_err(|error| invalid!(key, "{error}; check the path"))
}

pub fn read_secret(path: &Path) -> Result<Secret> {
    let read = || anyhow::Ok(text::decode(&std::fs::read(path)?)?.into_owned());
    let text = read().map_err(|error| {
        // Show the path only if its folder exists. Otherwise it may be the secret itself.
        let shown = match path.parent().is_some_and(Path::is_dir) {
            true => path.display().to_string(),
            false => "the file".to_owned(),
        };
        anyhow!("cannot read {shown}: {error}")
    })?;
    Ok(Secret::new(text.trim_end_matches(['\r', '\n'])))
}

impl Live<Login> {
    /// Returns the login to use now, reading the password file again. While the file is being
    /// replaced, and so is missing or empty, the last password is kept.
    pub fn current(&self) -> Arc<Login> {
        let known = self.get();
        // Only a regular file is read again, because a pipe can be read only once.
        let file = known.password_file.as_deref().filter(|path| path.is_file());
        let password =
            file.and_then(|path| read_secret(path).ok()).filter(|it| !it.expose().is_empty());
        if password.is_some() && password != known.password {
            self.set(Login { password, ..(*known).clone() }.into());
        }
        self.get()
    }

    pub fn user(&self) -> Option<String> {
        self.get().user.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_file_is_read_again_and_its_last_password_stands_while_it_is_being_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("password");
        let login = Live::from(Login { password_file: Some(path.clone()), ..Login::default() });
        let after = |text: Option<&str>| {
            text.map_or_else(|| std::fs::remove_file(&path), |text| std::fs::write(&path, text))
                .unwrap();
            login.current().password.as_ref().unwrap().expose().to_owned()
        };
        let seen = [Some("first\n"), Some(""), None, Some("\u{feff}second\r\n")].map(after);
        assert_eq!(seen, ["first", "first", "first", "second"]);
    }
}
