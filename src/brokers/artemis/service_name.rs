//! Names the service behind a client.
//!
//! A client id must be unique, so it is often a service's name with a number or a random part after
//! it, or is random throughout. Only the name is kept, so that a service's instances count as one.

use crate::model::Name;

/// What client libraries put before an id that they make up.
const LIBRARY_PREFIXES: [&str; 4] = ["ID", "auto", "mqttjs", "paho"];
const SEPARATORS: [char; 5] = ['-', '_', '.', ':', '/'];
const LONGEST_NAME: usize = 200;

/// The name in a client id, or else the user.
pub fn service_name(client_id: Option<&str>, user: Option<&str>) -> Option<Name> {
    let name = client_id.and_then(name_in).or(user).filter(|name| !name.is_empty())?;
    Some(name[..name.floor_char_boundary(LONGEST_NAME)].into())
}

fn name_in(client_id: &str) -> Option<&str> {
    let is_made_up = |word: &str| {
        let digits = word.bytes().filter(u8::is_ascii_digit).count();
        let is_hex = word.len() >= 8 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_hex || digits >= 4 || digits == word.len()
    };
    if LIBRARY_PREFIXES.contains(&client_id.split(SEPARATORS).next()?) {
        return None;
    }
    let words = client_id.split(SEPARATORS).take_while(|word| !is_made_up(word));
    let length: usize = words.map(|word| word.len() + 1).sum();
    Some(&client_id[..length.checked_sub(1)?])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_id_counts_up_to_its_made_up_part_and_the_user_stands_in_for_it() {
        for (client_id, name) in [
            ("billing", "billing"),
            ("billing-v2", "billing-v2"),
            ("billing-api-7d9f8b6c5d-x2x7z", "billing-api"),
            ("sensor_17", "sensor"),
            ("5f0c9d2e-7b1a-4c3d-9e8f-0a1b2c3d4e5f", "user"),
            ("ID:web-1-41233-1:1", "user"),
            ("mqttjs_ab12cd34", "user"),
            ("paho1790000000", "user"),
            ("", "user"),
        ] {
            assert_eq!(service_name(Some(client_id), Some("user")).as_deref(), Some(name));
        }
        assert_eq!(service_name(Some("17"), None), None);
    }
}
