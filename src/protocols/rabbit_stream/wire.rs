//! The Stream protocol's frames, as plain functions over bytes.

use std::collections::BTreeMap;
use std::io::Read;

use bytes::{Buf, BufMut, Bytes};

use crate::model::Name;
use crate::model::topology::{Advertised, Members};

pub const OK: u16 = 1;
/// The size limit of a frame, and of a batch after decompression.
pub const MAX_FRAME: usize = 32 << 20;
const GZIP: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed;

impl From<bytes::TryGetError> for Malformed {
    fn from(_: bytes::TryGetError) -> Self {
        Self
    }
}

pub type Result<T> = std::result::Result<T, Malformed>;

/// Writes a string with a 16-bit length. The caller must have checked that `text` fits.
pub fn put_text(frame: &mut Vec<u8>, text: &str) {
    frame.put_u16(text.len() as u16);
    frame.put_slice(text.as_bytes());
}

pub fn put_bytes(frame: &mut Vec<u8>, bytes: &[u8]) {
    frame.put_u32(bytes.len() as u32);
    frame.put_slice(bytes);
}

pub fn take(bytes: &mut Bytes, length: usize) -> Result<Bytes> {
    if length <= bytes.len() { Ok(bytes.split_to(length)) } else { Err(Malformed) }
}

pub fn text(bytes: &mut Bytes) -> Result<Name> {
    let length = bytes.try_get_i16()?.max(0) as usize;
    Ok(String::from_utf8_lossy(&take(bytes, length)?).into())
}

/// Reads a counted list. Each item takes at least a byte, so a false count cannot cause a large
/// allocation.
pub fn list<T, All: FromIterator<T>>(
    bytes: &mut Bytes,
    mut item: impl FnMut(&mut Bytes) -> Result<T>,
) -> Result<All> {
    (0..bytes.try_get_u32()?).map(|_| item(bytes)).collect()
}

/// Decodes a metadata response into the members of each stream that exists.
pub fn metadata(bytes: &mut Bytes) -> Result<BTreeMap<Name, Members<Advertised>>> {
    let nodes: BTreeMap<u16, Advertised> = list(bytes, |bytes| {
        Ok((bytes.try_get_u16()?, Advertised { host: text(bytes)?, port: bytes.try_get_u32()? }))
    })?;
    let streams: Vec<_> = list(bytes, |bytes| {
        let name = text(bytes)?;
        let code = bytes.try_get_u16()?;
        let leader = bytes.try_get_u16()?;
        let replicas: Vec<u16> = list(bytes, |bytes| Ok(bytes.try_get_u16()?))?;
        let replicas = replicas.iter().filter_map(|replica| nodes.get(replica).cloned()).collect();
        Ok((code == OK).then(|| {
            (
                name,
                Members {
                    leader: nodes.get(&leader).cloned(),
                    replicas,
                    offline: Default::default(),
                },
            )
        }))
    })?;
    Ok(streams.into_iter().flatten().collect())
}

/// Calls `visit` with the offset, write time and bytes of each message in a delivered chunk, until
/// it returns `false`. The bytes are `None` if the message's batch cannot be decompressed: only
/// gzip is supported. Returns the chunk's first offset.
pub fn chunk(
    mut bytes: Bytes,
    mut visit: impl FnMut(u64, i64, Option<Bytes>) -> bool,
) -> Result<u64> {
    let _subscription = bytes.try_get_u8()?;
    let _version = bytes.try_get_u8()?;
    let _kind = bytes.try_get_u8()?;
    let entries = bytes.try_get_u16()?;
    let _records = bytes.try_get_u32()?;
    let written_at = bytes.try_get_i64()?;
    let _epoch = bytes.try_get_u64()?;
    let first = bytes.try_get_u64()?;
    let checksum = bytes.try_get_u32()?;
    let length = bytes.try_get_u32()?;
    let _trailer = bytes.try_get_u32()?;
    let _filter = bytes.try_get_u32()?;

    let mut data = take(&mut bytes, length as usize)?;
    let mut crc = flate2::Crc::new();
    crc.update(&data);
    if crc.sum() != checksum {
        return Err(Malformed);
    }

    let sized = |bytes: &mut Bytes| {
        bytes.try_get_u32().map_err(Malformed::from).and_then(|length| take(bytes, length as usize))
    };
    let mut offset = first;
    for _ in 0..entries {
        let (count, mut batch) = if data.first().ok_or(Malformed)? & 0x80 == 0 {
            let whole = data.clone();
            (sized(&mut data).map(|_| 1)?, Some(whole))
        } else {
            let compression = data.try_get_u8()? >> 4 & 7;
            let count = data.try_get_u16()?;
            let _inflated = data.try_get_u32()?;
            (count, inflate(compression, sized(&mut data)?))
        };
        for _ in 0..count {
            if !visit(offset, written_at, batch.as_mut().map(sized).transpose()?) {
                return Ok(first);
            }
            offset = offset.wrapping_add(1);
        }
    }
    Ok(first)
}

fn inflate(compression: u8, batch: Bytes) -> Option<Bytes> {
    if compression != GZIP {
        return (compression == 0).then_some(batch);
    }
    let mut inflated = Vec::new();
    Read::take(flate2::read::GzDecoder::new(&*batch), MAX_FRAME as u64)
        .read_to_end(&mut inflated)
        .ok()?;
    (inflated.len() < MAX_FRAME).then(|| inflated.into())
}
