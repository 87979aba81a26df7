//! The keys that follow from the cluster's secret.

use std::num::NonZeroU32;

use aws_lc_rs::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::{hkdf, pbkdf2, rand};

use crate::config::Secret;

/// Anyone who captures a datagram can try secrets against it, so each try is made slow.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(100_000).unwrap();
pub const TAG_LENGTH: usize = 16;

pub struct Keys(hkdf::Salt);

impl Keys {
    pub fn new(secret: &Secret) -> Self {
        let mut root = [0; 32];
        let (algorithm, salt) = (pbkdf2::PBKDF2_HMAC_SHA256, b"brokerscope cluster");
        pbkdf2::derive(algorithm, ITERATIONS, salt, secret.expose().as_bytes(), &mut root);
        Self(hkdf::Salt::new(hkdf::HKDF_SHA256, &root))
    }

    /// A key for one purpose, which takes both the secret and `material` to know.
    pub fn derive(&self, material: &[u8], purpose: &[&[u8]]) -> Option<Key> {
        let extracted = self.0.extract(material);
        let key = UnboundKey::from(extracted.expand(purpose, &CHACHA20_POLY1305).ok()?);
        Some(Key { key: LessSafeKey::new(key), used: 0 })
    }
}

pub struct Key {
    key: LessSafeKey,
    used: u64,
}

impl Key {
    /// Counting makes a frame that is repeated, left out or out of order fail to open.
    fn next_nonce(&mut self) -> Nonce {
        let mut nonce = [0; NONCE_LEN];
        nonce[4..].copy_from_slice(&self.used.to_be_bytes());
        self.used += 1;
        Nonce::assume_unique_for_key(nonce)
    }

    pub fn seal_next(&mut self, frame: &mut Vec<u8>) -> Option<()> {
        let nonce = self.next_nonce();
        self.key.seal_in_place_append_tag(nonce, Aad::empty(), frame).ok()
    }

    pub fn open_next<'a>(&mut self, frame: &'a mut [u8]) -> Option<&'a [u8]> {
        let nonce = self.next_nonce();
        self.key.open_in_place(nonce, Aad::empty(), frame).ok().map(|plain| &*plain)
    }

    /// For a key that every member uses: the nonce is random, and follows the text.
    pub fn seal_datagram(&self, datagram: &mut Vec<u8>) -> Option<()> {
        let mut nonce = [0; NONCE_LEN];
        rand::fill(&mut nonce).ok()?;
        self.key
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), datagram)
            .ok()?;
        datagram.extend(nonce);
        Some(())
    }

    pub fn open_datagram<'a>(&self, datagram: &'a mut [u8]) -> Option<&'a [u8]> {
        let (sealed, nonce) = datagram.split_last_chunk_mut::<NONCE_LEN>()?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        self.key.open_in_place(nonce, Aad::empty(), sealed).ok().map(|plain| &*plain)
    }
}
