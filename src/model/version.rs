//! A broker's version, as far as it decides what the agent may do.

use std::fmt;

/// The major, minor and patch numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub [u32; 3]);

impl Version {
    /// Reads `4.1.3`, `3.13.0-rc.2` or `2.33.0.redhat-00010`. A build from source may call itself
    /// `0.0.0`, which says nothing.
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split(['.', '-', '+']).map_while(|part| part.parse().ok());
        let version = [numbers.next()?, numbers.next()?, numbers.next().unwrap_or(0)];
        (version[0] > 0).then_some(Self(version))
    }

    /// `wanted` may leave out the patch number.
    pub fn is_at_least<const N: usize>(self, wanted: [u32; N]) -> bool {
        self.0[..] >= wanted[..]
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(formatter, "{major}.{minor}.{patch}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_by_their_numbers_whatever_follows() {
        let version = |text| Version::parse(text).unwrap();
        assert_eq!(version("2.33.0.redhat-00010"), Version([2, 33, 0]));
        assert_eq!(version("3.13.4-rc.1+12"), Version([3, 13, 4]));
        assert!(version("3.13").is_at_least([3, 13]) && version("3.13.10").is_at_least([3, 13, 5]));
        assert!(
            !version("3.9.29").is_at_least([3, 13]) && !version("3.13.4").is_at_least([3, 13, 5])
        );
        assert_eq!(["", "main", "0.0.0"].map(Version::parse), [None; 3]);
    }
}
