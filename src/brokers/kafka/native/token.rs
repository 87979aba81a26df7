//! Sets a client's OAUTHBEARER token, with the SASL extensions that the crate cannot pass.

use std::ffi::{CString, c_char};

use rdkafka::bindings as sys;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::producer::{BaseProducer, Producer, ProducerContext};
use rdkafka::types::RDKafka;

use crate::brokers::tokens::Token;
use crate::clock;
use crate::model::TimeDelta;

/// librdkafka needs an expiry for every token, but goes on using one that has passed it.
const LIFE_IF_UNKNOWN: TimeDelta = TimeDelta::minutes(24 * 60);

/// # Safety
/// `native` returns a client that lives as long as `self`.
pub unsafe trait NativeClient: Send + Sync + 'static {
    fn native(&self) -> *mut RDKafka;
}

// SAFETY: the consumer owns its client.
unsafe impl<C: ConsumerContext + 'static> NativeClient for BaseConsumer<C> {
    fn native(&self) -> *mut RDKafka {
        self.client().native_ptr()
    }
}

// SAFETY: the producer owns its client.
unsafe impl<C: ProducerContext + 'static> NativeClient for BaseProducer<C> {
    fn native(&self) -> *mut RDKafka {
        self.client().native_ptr()
    }
}

/// The client uses the token for each new connection, and when a broker wants it to log in again.
pub fn set_token(
    client: &impl NativeClient,
    token: &Token,
    extensions: &[(String, String)],
) -> Result<(), Code> {
    let c_string = |text: &str| CString::new(text).map_err(|_| Code::InvalidArgument);
    let value = c_string(token.value.expose())?;
    let expires_at = token.expires_at.unwrap_or_else(|| clock::now() + LIFE_IF_UNKNOWN);
    let extensions = extensions.iter().flat_map(|(name, value)| [c_string(name), c_string(value)]);
    let extensions = extensions.collect::<Result<Vec<_>, _>>()?;
    let mut pointers = Vec::from_iter(extensions.iter().map(|text| text.as_ptr()));
    // The text of an error is not used, as it may quote the token.
    let mut error: [c_char; 256] = [0; 256];
    // SAFETY: the client is alive, and librdkafka copies every string before it returns.
    let code = unsafe {
        sys::rd_kafka_oauthbearer_set_token(
            client.native(),
            value.as_ptr(),
            expires_at.0 / 1_000,
            // The broker takes the principal from the token. This name is only for logs.
            c"brokerscope".as_ptr(),
            pointers.as_mut_ptr(),
            pointers.len(),
            error.as_mut_ptr(),
            error.len(),
        )
    };
    match code.into() {
        Code::NoError => Ok(()),
        code => Err(code),
    }
}
