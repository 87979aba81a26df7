//! Compressed bodies: gzip, deflate and zstd.

use std::borrow::Cow;
use std::error::Error;
use std::io::Read;

use flate2::bufread::{
    DeflateDecoder, DeflateEncoder, GzEncoder, MultiGzDecoder, ZlibDecoder, ZlibEncoder,
};

/// The most bytes that a body is decompressed to.
pub const MAX_DECOMPRESSED: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Compression {
    Gzip,
    /// What HTTP and most libraries call deflate.
    #[strum(serialize = "deflate")]
    Zlib,
    /// Deflate with no header, as .NET's `DeflateStream` writes it.
    #[strum(serialize = "deflate")]
    RawDeflate,
    Zstd,
}

/// Why only the start of a body could be decompressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    TooLarge,
    Damaged,
}

#[derive(Debug)]
pub struct Decompressed<'a> {
    pub bytes: Cow<'a, [u8]>,
    pub compression: Option<Compression>,
    pub fault: Option<Fault>,
}

impl<'a> Decompressed<'a> {
    pub fn unchanged(bytes: &'a [u8]) -> Self {
        Self { bytes: bytes.into(), compression: None, fault: None }
    }
}

/// Decompresses up to `limit` bytes. The first bytes count before `content_encoding`, because many
/// senders declare nothing, and kombu calls zlib data "gzip".
pub fn decompress<'a>(
    body: &'a [u8],
    content_encoding: Option<&str>,
    limit: usize,
) -> Decompressed<'a> {
    let is_deflate = || content_encoding.is_some_and(|it| it.to_lowercase().contains("deflate"));
    let compression = match body {
        [0x1f, 0x8b, ..] => Compression::Gzip,
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Compression::Zstd,
        [0x78, flags, ..] if u16::from_be_bytes([0x78, *flags]).is_multiple_of(31) => {
            Compression::Zlib
        }
        [_, ..] if is_deflate() => Compression::RawDeflate,
        _ => return Decompressed::unchanged(body),
    };
    let mut bytes = Vec::new();
    let read = compression
        .decoder(body)
        .and_then(|it| Ok(it.take(limit as u64 + 1).read_to_end(&mut bytes)?));
    let fault = match (read, compression) {
        (Ok(length), _) => (length > limit).then_some(Fault::TooLarge),
        (Err(_), Compression::Gzip | Compression::Zstd) => Some(Fault::Damaged),
        // Plain text can start as deflate does.
        (Err(_), _) => return Decompressed::unchanged(body),
    };
    bytes.truncate(limit);
    Decompressed { bytes: bytes.into(), compression: Some(compression), fault }
}

impl Compression {
    fn decoder(self, body: &[u8]) -> Result<Box<dyn Read + '_>, Box<dyn Error>> {
        Ok(match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(body)),
            Self::Zlib => Box::new(ZlibDecoder::new(body)),
            Self::RawDeflate => Box::new(DeflateDecoder::new(body)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(body)?;
                decoder.window_log_max(MAX_DECOMPRESSED.ilog2())?;
                Box::new(decoder)
            }
        })
    }

    pub fn compress(self, plain: &[u8]) -> Result<Vec<u8>, Box<dyn Error>> {
        let level = flate2::Compression::default();
        let mut encoder: Box<dyn Read> = match self {
            Self::Gzip => Box::new(GzEncoder::new(plain, level)),
            Self::Zlib => Box::new(ZlibEncoder::new(plain, level)),
            Self::RawDeflate => Box::new(DeflateEncoder::new(plain, level)),
            // In one call, so that the frame states its length, which some decoders require.
            Self::Zstd => return Ok(zstd::bulk::compress(plain, 0)?),
        };
        let mut compressed = Vec::new();
        encoder.read_to_end(&mut compressed)?;
        Ok(compressed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_comes_back_and_stops_at_the_limit() {
        use Compression::*;
        for format in [Gzip, Zlib, RawDeflate, Zstd] {
            let packed = format.compress(&[b'a'; 100]).unwrap();
            let read = |limit| decompress(&packed, Some("Deflate"), limit);
            assert_eq!((read(100).compression, read(100).fault), (Some(format), None));
            assert_eq!(*read(100).bytes, [b'a'; 100]);
            assert_eq!((read(99).bytes.len(), read(99).fault), (99, Some(Fault::TooLarge)));
        }
    }

    #[test]
    fn text_that_starts_like_deflate_stays_text_and_a_cut_gzip_is_damaged() {
        assert_eq!(*decompress(b"x = 1", None, 100).bytes, *b"x = 1");
        let packed = Compression::Gzip.compress(b"some words").unwrap();
        assert_eq!(decompress(&packed[..packed.len() - 3], None, 100).fault, Some(Fault::Damaged));
    }
}
