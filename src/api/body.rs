//! Reads a request's body, within limits on its size and on the memory that parsing it would take.

use axum::body::{Bytes, to_bytes};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use serde::de::DeserializeOwned;

use super::Problem;

/// Fits the largest message body that the agent would send, in base64. Request bodies are read only
/// for admins.
pub const MAX_BYTES: usize = 48 << 20;
/// Limits the number of JSON values, because a two-byte value can take hundreds of bytes once
/// parsed.
const MAX_VALUES: usize = 250_000;

pub async fn read(body: axum::body::Body) -> Result<Bytes, Problem> {
    let too_large = |what: String| {
        Problem::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body {what}; send less at a time"))
    };
    let bytes = to_bytes(body, MAX_BYTES).await;
    let bytes =
        bytes.map_err(|_| too_large(format!("is cut short, or over {} MiB", MAX_BYTES >> 20)))?;
    if count_values(&bytes) > MAX_VALUES {
        return Err(too_large(format!("has over {MAX_VALUES} JSON values")));
    }
    Ok(bytes)
}

/// Counts the values inside arrays and objects, without parsing. An empty one counts as one value.
fn count_values(json: &[u8]) -> usize {
    let mut is_in_string = false;
    let mut is_escaped = false;
    let starts_value = |byte: &&u8| {
        is_in_string ^= **byte == b'"' && !is_escaped;
        is_escaped = **byte == b'\\' && !is_escaped;
        !is_in_string && matches!(byte, b',' | b'[' | b'{')
    };
    json.iter().filter(starts_value).count()
}

/// A JSON extractor that applies the limits of [`read`] and fails with a [`Problem`].
pub struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Body<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> Result<Self, Problem> {
        let (parts, body) = request.into_parts();
        let request = Request::from_parts(parts, read(body).await?.into());
        let json = axum::Json::from_request(request, state).await;
        json.map(|json| Self(json.0))
            .map_err(|error| Problem::new(error.status(), error.body_text()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_in_a_string_is_not_counted() {
        assert_eq!(count_values(br#"{"a":[1,2],"b":"[,\",{","c":"\\","d":{"e":0}}"#), 7);
    }
}
