use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use super::*;
use crate::model::Timestamp;

const NOW: Timestamp = Timestamp::from_seconds(1_000);

fn jwt(expiry: &str) -> String {
    format!(
        "e30.{}.c2ln",
        BASE64_URL_SAFE_NO_PAD.encode(format!(r#"{{"sub":"me","exp":{expiry}}}"#))
    )
}

#[test]
fn a_token_ends_at_the_earlier_of_its_two_expiries_that_has_not_passed() {
    for (text, life, end) in [
        (jwt("1060"), None, Some(1_060)),
        (jwt("1060"), Some(3_600.0), Some(1_060)),
        (jwt("5000"), Some(60.0), Some(1_060)),
        (jwt("900"), Some(60.0), Some(1_060)),
        (jwt("1e300"), None, Some(1_000 + 365 * 86_400)),
        ("opaque".to_owned(), Some(60.0), Some(1_060)),
        ("opaque".to_owned(), None, None),
    ] {
        let token = Token::parse(&text, life, NOW).unwrap();
        assert_eq!(token.expires_at, end.map(Timestamp::from_seconds), "{text} {life:?}");
    }
    assert!(Token::parse(&jwt("900"), None, NOW).unwrap_err().contains("expired"));
}

#[test]
fn a_file_is_read_as_people_save_it_and_no_error_quotes_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("token");
    let read = |text: &str| {
        std::fs::write(&path, text).unwrap();
        read_file(&path)
    };
    for text in ["hunter2", "\u{feff}hunter2\r\n", " Bearer hunter2\n", "\"hunter2\"\n"] {
        assert_eq!(read(text).unwrap().value.expose(), "hunter2");
    }
    for text in ["", "hunter2\nhunter2", r#"{"access_token":"hunter2"}"#] {
        let error = read(text).unwrap_err().to_string();
        assert!(error.starts_with("the token in") && !error.contains("hunter2"), "{error}");
    }
}

/// Issues the tokens "1", "2" and so on, which last ten minutes.
#[derive(Default)]
struct Issuer {
    issued: AtomicU32,
    is_down: AtomicBool,
}

fn source(region: &str) -> TokenSource {
    TokenSource::MskIam { region: region.to_owned() }
}

fn start() -> (Arc<Issuer>, Live<TokenSource>, Tokens) {
    let (issuer, source) = (Arc::new(Issuer::default()), Live::from(source("a")));
    let shared = issuer.clone();
    let tokens = Tokens::fetching(source.clone(), move |_| {
        std::future::ready(match shared.is_down.load(Ordering::Relaxed) {
            true => Err(BrokerError::transient("the issuer is down")),
            false => {
                let number = shared.issued.fetch_add(1, Ordering::Relaxed) + 1;
                Ok(Token::parse(&number.to_string(), Some(600.0), clock::now()).unwrap())
            }
        })
    });
    (issuer, source, tokens)
}

/// How many seconds pass until the next token, to the nearest.
async fn time_to_next(tokens: &Tokens) -> i64 {
    let (old, start) = (tokens.current().await.unwrap(), tokio::time::Instant::now());
    tokens.after(&old).await;
    (TimeDelta::from(start.elapsed()) + TimeDelta::millis(500)).whole_seconds()
}

#[tokio::test(start_paused = true)]
async fn a_token_is_renewed_at_half_its_life_and_sooner_after_a_refusal_or_a_reload() {
    let (_, settings, tokens) = start();
    assert_eq!(time_to_next(&tokens).await, 300);
    tokens.report_refusal();
    assert_eq!(time_to_next(&tokens).await, 60);
    settings.set(source("b").into());
    assert_eq!(time_to_next(&tokens).await, 0);
}

#[tokio::test(start_paused = true)]
async fn the_last_token_serves_until_it_expires_and_then_the_cause_is_told() {
    let (issuer, _, tokens) = start();
    let first = tokens.current().await.unwrap();
    issuer.is_down.store(true, Ordering::Relaxed);
    sleep(Duration::from_secs(590)).await;
    assert_eq!(tokens.latest().unwrap().value, first.value);
    sleep(Duration::from_secs(20)).await;
    assert_eq!(tokens.latest().unwrap_err().cause, "the issuer is down");
    issuer.is_down.store(false, Ordering::Relaxed);
    assert_eq!(tokens.after(&first).await.value.expose(), "2");
}

#[tokio::test(start_paused = true)]
async fn renewal_ends_with_its_last_user() {
    let (issuer, _, tokens) = start();
    tokens.current().await.unwrap();
    drop(tokens);
    sleep(Duration::from_secs(3_600)).await;
    assert_eq!(issuer.issued.load(Ordering::Relaxed), 1);
}
