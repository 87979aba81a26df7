//! How much to fetch of a partition at a time.
//!
//! The broker counts compressed bytes, and librdkafka holds a whole fetch uncompressed. So reading
//! begins with small fetches, and their size then follows what they turn out to take in memory.

/// The memory that all fetches of one reader may take together, uncompressed.
const MEMORY_BUDGET: usize = 32 << 20;
pub const SMALLEST: usize = 1 << 10;
/// Small fetches say little about the records that follow them, so the size grows in steps.
const MOST_GROWTH: usize = 8;

/// Returns the next fetch size, given that a fetch of `size` took up to `held` bytes of memory and
/// that `partitions` are read at once. The size grows only up to `largest`.
pub fn adjusted(size: usize, held: usize, partitions: usize, largest: usize) -> usize {
    let budget = MEMORY_BUDGET / partitions.max(1);
    let fitting = size.saturating_mul(budget) / held.max(1);
    // Each change takes a new client, so a small one is not worth it.
    match 1 << fitting.max(SMALLEST).ilog2() {
        smaller if held > 2 * budget => smaller,
        larger if held > 0 && larger >= 4 * size => {
            larger.min(MOST_GROWTH * size).min(largest).max(size)
        }
        _ => size,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_settles_where_the_fetches_fit_in_memory_whatever_the_compression() {
        const LARGEST: usize = 64 << 10;
        for (ratio, start, settled) in [
            (1, SMALLEST, LARGEST),
            (100, SMALLEST, 8 << 10),
            (1_400, SMALLEST, SMALLEST),
            (1_400, LARGEST, SMALLEST),
        ] {
            let end = (0..9).fold(start, |size, _| adjusted(size, size * ratio, 12, LARGEST));
            assert_eq!(end, settled, "{ratio}");
            assert!(end * ratio * 12 <= MEMORY_BUDGET);
        }
        assert_eq!(adjusted(SMALLEST, 0, 12, LARGEST), SMALLEST);
    }
}
