//! The keys that are derived from the cluster's secret.

use std::num::NonZeroU32;

use aws_lc_rs::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::{hkdf, pbkdf2, rand};

use crate::config::Secret;

/// Anyone who captures a datagram can try secrets against it, so each try is made slow.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(100_000).unwrap();

pub struct Keys(hkdf::Prk);

impl Keys {
    pub fn new(secret: &Secret) -> Self {
        let mut root = [0; 32];
        let salt = b"brokerscope cluster";
        let secret = secret.expose().as_bytes();
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ITERATIONS, salt, secret, &mut root);
        Self(hkdf::Salt::new(hkdf::HKDF_SHA256, &root).extract(&[]))
    }

    /// The pre-shared key of the Noise handshake.
    pub fn for_links(&self) -> Result<[u8; 32], Unspecified> {
        let mut key = [0; 32];
        self.0.expand(&[b"link"], hkdf::HKDF_SHA256)?.fill(&mut key)?;
        Ok(key)
    }

    /// This derivation must not change with the protocol's version. A member of another version
    /// has to open a datagram to see that, and not report a wrong secret.
    pub fn for_gossip(&self) -> Result<DatagramKey, Unspecified> {
        let key = UnboundKey::from(self.0.expand(&[b"gossip"], &CHACHA20_POLY1305)?);
        Ok(DatagramKey(LessSafeKey::new(key)))
    }
}

/// Encrypts gossip. Every member uses the same key, so each nonce is random. The nonce is appended
/// to the ciphertext.
pub struct DatagramKey(LessSafeKey);

impl DatagramKey {
    pub fn seal(&self, datagram: &mut Vec<u8>) -> Result<(), Unspecified> {
        let mut nonce = [0; NONCE_LEN];
        rand::fill(&mut nonce)?;
        self.0.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::empty(),
            datagram,
        )?;
        datagram.extend(nonce);
        Ok(())
    }

    pub fn open<'a>(&self, datagram: &'a mut [u8]) -> Option<&'a [u8]> {
        let (sealed, nonce) = datagram.split_last_chunk_mut::<NONCE_LEN>()?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        self.0.open_in_place(nonce, Aad::empty(), sealed).ok().map(|plain| &*plain)
    }
}
