//! Keeps what a person typed out of errors where it may hold a password.
//!
//! Errors quote a bad value so that it can be found. A URL with a login, or a whole configuration,
//! can be given by mistake for any flag or key, and errors end up in shared logs.

use super::text::printable;

pub const HIDDEN: &str = "<hidden>";
const SECRET_KEYS: [&str; 3] = ["password", "secret", "token"];

/// Whether text looks like a URL with a login, a setting of a secret, or the contents of a file.
pub fn may_hold_secret(text: &str) -> bool {
    let has_login = text.rsplit_once('@').is_some_and(|(before, _)| before.contains(':'));
    // As in tcp://user:password, where the host was left out.
    let has_word_for_port = text.split_once("://").is_some_and(|(_, rest)| {
        let port = rest.rsplit(']').next().and_then(|rest| rest.split_once(':'));
        port.is_some_and(|(_, port)| port.split('/').next().unwrap_or(port).parse::<u16>().is_err())
    });
    let lower = text.to_lowercase();
    let sets_secret = |key| lower.split_once(key).is_some_and(|(_, rest)| rest.contains('='));
    let is_file = text.trim().contains('\n') || text.contains("-----BEGIN");
    has_login || has_word_for_port || SECRET_KEYS.into_iter().any(sets_secret) || is_file
}

pub fn shown(text: &str) -> &str {
    if may_hold_secret(text) { HIDDEN } else { text }
}

/// Hides each of `typed` in a message, and each text in double quotes, that may hold a secret.
pub fn hide_secrets<'a>(message: &str, typed: impl IntoIterator<Item = &'a str>) -> String {
    let mut secrets =
        Vec::from_iter(typed.into_iter().map(str::trim).filter(|it| may_hold_secret(it)));
    // Longest first, because one secret may be a prefix of another.
    secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    let mut message = message.to_owned();
    for secret in secrets {
        for form in [secret.to_owned(), printable(secret)] {
            message = message.replace(&form, HIDDEN);
        }
    }
    hide_quoted(&message)
}

/// Hides each quoted text that may hold a secret. Quotes are escaped as `{:?}` writes them.
fn hide_quoted(message: &str) -> String {
    let mut safe = String::new();
    let mut rest = message;
    while let Some((before, after)) = rest.split_once('"') {
        let mut is_escaped = false;
        let end = after.find(|character| {
            let is_end = character == '"' && !is_escaped;
            is_escaped = character == '\\' && !is_escaped;
            is_end
        });
        let Some(end) = end else { break };
        let quoted = &after[..end];
        safe += before;
        if may_hold_secret(&quoted.replace("\\n", "\n")) {
            safe += HIDDEN;
        } else {
            safe += &format!("\"{quoted}\"");
        }
        rest = &after[end + 1..];
    }
    safe + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_values_stay_visible() {
        for text in ["soon", "me@corp", "http://a:7946/x", "tcp://[::1]:1", "/run/secrets/password"]
        {
            let message = format!("{text} and {text:?} are wrong");
            assert_eq!(hide_secrets(&message, [text]), message);
        }
    }

    #[test]
    fn a_login_a_setting_or_a_file_is_hidden_however_it_is_quoted() {
        for text in [
            "tcp://admin:hun\"t er\\2@host",
            "admin:hunter2@host",
            "amqp://admin:hunter2",
            "tcp://host?trustStorePassword=hunter2",
            "user = 'a'\nkey = 'hunter2'",
        ] {
            let message = format!("{text}, {} and \"this\"", printable(text));
            assert_eq!(hide_secrets(&message, [text]), "<hidden>, <hidden> and \"this\"");
            assert_eq!(
                hide_secrets(&format!("key: {text:?} is wrong"), []),
                "key: <hidden> is wrong"
            );
        }
    }
}
