//! The tests that a convention can make on a message.

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::field::{Field, Pattern};
use super::one_or_many::{OneOrMany, field_or_table};

#[derive(Clone, Debug, PartialEq)]
pub enum Condition {
    Test(Field, Test),
    Any(Vec<Condition>),
    All(Vec<Condition>),
}

/// A null counts as missing, and a missing field passes only [`Test::Missing`].
#[derive(Clone, Debug, PartialEq)]
pub enum Test {
    Present,
    Missing,
    Is(Vec<String>),
    IsNot(Vec<String>),
    Matches(Pattern),
    SameAs(Field),
}

impl Condition {
    pub fn add_fields<'a>(&'a self, fields: &mut Vec<&'a Field>) {
        match self {
            Self::Test(field, Test::SameAs(other)) => fields.extend([field, other]),
            Self::Test(field, _) => fields.push(field),
            Self::Any(conditions) | Self::All(conditions) => {
                for condition in conditions {
                    condition.add_fields(fields);
                }
            }
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    field: Option<Field>,
    missing: Option<bool>,
    is: Option<OneOrMany<String>>,
    is_not: Option<OneOrMany<String>>,
    matches: Option<Pattern>,
    same_as: Option<Field>,
    any: Option<OneOrMany<Condition>>,
    all: Option<OneOrMany<Condition>>,
}

impl<'de> Deserialize<'de> for Condition {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let keys: Keys = field_or_table(deserializer)?;
        let tests = [
            keys.missing.map(|is_missing| if is_missing { Test::Missing } else { Test::Present }),
            keys.is.map(|values| Test::Is(values.0)),
            keys.is_not.map(|values| Test::IsNot(values.0)),
            keys.matches.map(Test::Matches),
            keys.same_as.map(Test::SameAs),
        ];
        let mut tests: Vec<Test> = tests.into_iter().flatten().collect();
        match (keys.field, keys.any, keys.all, tests.len()) {
            (Some(field), None, None, 0 | 1) => {
                Ok(Self::Test(field, tests.pop().unwrap_or(Test::Present)))
            }
            (None, Some(any), None, 0) => Ok(Self::Any(any.0)),
            (None, None, Some(all), 0) => Ok(Self::All(all.0)),
            _ => Err(D::Error::custom(
                "a condition is `field` with at most one of is, is_not, matches, same_as and missing, \
                 or else `any` or `all` alone: put further conditions in a list",
            )),
        }
    }
}
