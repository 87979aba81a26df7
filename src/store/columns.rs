//! How the model's values are kept in columns.

use rusqlite::ToSql;
use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ToSqlOutput, ValueRef};

use crate::model::flow::{Capture, DeadlineSource, EventKind, LatencySource, MatchedBy, ReplyKind};
use crate::model::{FlowId, GapCause, Reason, State, TimeDelta, Timestamp};

/// An enum that is stored as its number. `rr_name` maps the numbers back to names.
pub trait Coded: Copy {
    fn code(self) -> u8;
}

macro_rules! coded {
    ($($name:ty),*) => {$(
        impl Coded for $name {
            fn code(self) -> u8 {
                self as u8
            }
        }

        impl ToSql for $name {
            fn to_sql(&self) -> rusqlite::Result<ToSqlOutput<'_>> {
                Ok(self.code().into())
            }
        }

        impl FromSql for $name {
            fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
                let code = u8::column_result(value)?;
                Self::from_repr(code).ok_or(FromSqlError::OutOfRange(code.into()))
            }
        }
    )*};
}

coded!(
    State,
    Reason,
    ReplyKind,
    MatchedBy,
    LatencySource,
    DeadlineSource,
    Capture,
    GapCause,
    EventKind
);

impl ToSql for Timestamp {
    fn to_sql(&self) -> rusqlite::Result<ToSqlOutput<'_>> {
        Ok(self.0.into())
    }
}

impl FromSql for Timestamp {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_i64().map(Self)
    }
}

impl ToSql for TimeDelta {
    fn to_sql(&self) -> rusqlite::Result<ToSqlOutput<'_>> {
        Ok(self.0.into())
    }
}

impl FromSql for TimeDelta {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_i64().map(Self)
    }
}

impl ToSql for FlowId {
    fn to_sql(&self) -> rusqlite::Result<ToSqlOutput<'_>> {
        Ok(self.0.cast_signed().into())
    }
}

impl FromSql for FlowId {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_i64().map(|id| Self(id.cast_unsigned()))
    }
}
