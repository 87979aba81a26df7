//! Evaluates one side of one convention on one message.
//!
//! A field has a value, is missing, or is unreadable because it lies in a body that cannot be read.
//! A condition on an unreadable field is neither true nor false, so such a reply is never taken for
//! a success. A JSON body is parsed at most once, and only when a field in it is asked for.

use std::borrow::Cow;
use std::cell::OnceCell;

use super::condition::{Condition, Test};
use super::definition::ReplyKeys;
use super::field::{Field, Source};
use crate::model::TimeDelta;
use crate::model::call::Outcome;
use crate::model::conventions::body::{self, Pointer, Unreadable};
use crate::model::conventions::{Broker, HeaderValue, Headers, MessageView, ViewedId};
use crate::model::flow::ReplyTo;

const BODY_START: usize = 256;

type Value<'a> = Result<Option<Cow<'a, [u8]>>, Unreadable>;

/// A message, with what the interpreter has read from it already.
pub struct Context<'a, M> {
    pub message: &'a M,
    pub address: &'a str,
    pub correlation_id: &'a ViewedId,
    pub reply_to: Option<&'a ReplyTo>,
}

pub struct Reader<'a, M> {
    context: &'a Context<'a, M>,
    /// `None` if the body is not to be parsed.
    pointers: Option<&'a [Pointer]>,
    json: OnceCell<Result<Vec<Option<String>>, Unreadable>>,
}

impl<'a, M: MessageView> Reader<'a, M> {
    pub fn new(context: &'a Context<'a, M>, pointers: Option<&'a [Pointer]>) -> Self {
        Self { context, pointers, json: OnceCell::new() }
    }

    fn field(&self, field: &Field) -> Value<'_> {
        let Context { message, address, correlation_id, reply_to } = *self.context;
        let body = || message.body().ok_or(Unreadable);
        let owned = |text: Option<&str>| text.map(|text| text.as_bytes().to_vec().into());
        Ok(match field {
            Field::CorrelationId => correlation_id.shown.as_deref().map(borrowed),
            Field::MessageId => owned(message.message_id(true).shown.as_deref()),
            Field::ReplyTo => reply_to.map(|it| borrowed(&it.address)),
            Field::Address => Some(borrowed(address)),
            Field::RoutingKey => message.routing_key().filter(|it| !it.is_empty()).map(borrowed),
            Field::Property(name) => message.property(name).and_then(bytes_of),
            Field::Header(name) => match message.headers().get(name) {
                // Of an array, the last item counts.
                Some(HeaderValue::Other) => message.headers().items(name).pop().and_then(bytes_of),
                value => value.and_then(bytes_of),
            },
            Field::Body(pointer) => {
                let pointers = self.pointers.ok_or(Unreadable)?;
                let values = self.json.get_or_init(|| body::json_values(body()?, pointers));
                let mut values = pointers.iter().zip(values.as_ref().map_err(|_| Unreadable)?);
                values
                    .find(|(it, _)| *it == pointer)
                    .and_then(|(_, it)| it.as_deref())
                    .map(borrowed)
            }
            Field::BodyStart => {
                body().map(|body| Some(body[..body.len().min(BODY_START)].into()))?
            }
            Field::JavaException => owned(body::java_exception(body()?)?.as_deref()),
            Field::PickleClass => owned(body::pickle_class(body()?)),
        })
    }

    fn test(&self, condition: &Condition) -> Result<bool, Unreadable> {
        let (field, test) = match condition {
            Condition::Test(field, test) => (field, test),
            Condition::Any(conditions) => return self.has_result(conditions, true),
            Condition::All(conditions) => return Ok(!self.has_result(conditions, false)?),
        };
        let Some(value) = self.field(field)? else { return Ok(matches!(test, Test::Missing)) };
        let is_among = |values: &[String]| values.iter().any(|it| it.as_bytes() == &*value);
        Ok(match test {
            Test::Present => true,
            Test::Missing => false,
            Test::Is(values) => is_among(values),
            Test::IsNot(values) => !is_among(values),
            Test::Matches(pattern) => pattern.matches(&value),
            Test::SameAs(other) => self.field(other)?.is_some_and(|other| other == value),
        })
    }

    /// Whether some condition gives `wanted`. One that does outweighs those that are unreadable.
    fn has_result(&self, conditions: &[Condition], wanted: bool) -> Result<bool, Unreadable> {
        let mut result = Ok(false);
        for condition in conditions {
            match self.test(condition) {
                Ok(found) if found == wanted => return Ok(true),
                Ok(_) => {}
                Err(unreadable) => result = Err(unreadable),
            }
        }
        result
    }

    fn evaluate(&self, conditions: &[Condition]) -> Result<bool, Unreadable> {
        Ok(!conditions.is_empty() && !self.has_result(conditions, false)?)
    }

    /// Whether the key is set and all its conditions are known to hold.
    pub fn holds(&self, conditions: &[Condition]) -> bool {
        !conditions.is_empty() && conditions.iter().all(|it| self.test(it) == Ok(true))
    }

    fn source(&self, source: &Source) -> Option<Cow<'_, [u8]>> {
        let value = self.field(&source.field).ok()??;
        let value = match &source.extract {
            Some(pattern) => pattern.extract(&value)?.to_vec().into(),
            None => value,
        };
        (!value.is_empty()).then_some(value)
    }

    pub(super) fn first<T>(
        &self,
        sources: &[Source],
        read: impl Fn(&[u8]) -> Option<T>,
    ) -> Option<T> {
        sources.iter().find_map(|source| read(&self.source(source)?))
    }

    pub fn id(&self, sources: &[Source]) -> Option<ViewedId> {
        let message = self.context.message;
        sources.iter().find_map(|source| {
            let id = match (&source.field, &source.extract) {
                (Field::CorrelationId, None) => self.context.correlation_id.clone(),
                (Field::MessageId, None) => message.own_id_as_quoted(),
                (Field::Header(name), None) => message.id_in_header(name, 0)?,
                _ => M::id_of_bytes(&self.source(source)?),
            };
            (!id.hashes.is_empty()).then_some(id)
        })
    }

    pub fn reply_address(&self, sources: &[Source]) -> Option<ReplyTo> {
        sources.iter().find_map(|source| match (&source.field, &source.extract) {
            (Field::ReplyTo, None) => self.context.reply_to.cloned(),
            _ => self.context.message.reply_address(&self.source(source)?),
        })
    }

    pub fn timeout(&self, sources: &[Source]) -> Option<TimeDelta> {
        self.first(sources, parse).map(TimeDelta::millis)
    }

    pub(super) fn outcome(&self, keys: &ReplyKeys) -> Result<Outcome, Unreadable> {
        Ok(if self.evaluate(&keys.error)? {
            Outcome::Error
        } else if self.evaluate(&keys.success)? {
            Outcome::Success
        } else if self.evaluate(&keys.progress)? {
            Outcome::Progress
        } else if keys.success.is_empty() {
            Outcome::Success
        } else {
            Outcome::Unreadable
        })
    }
}

fn borrowed(text: &str) -> Cow<'_, [u8]> {
    text.as_bytes().into()
}

fn bytes_of(value: HeaderValue<'_>) -> Option<Cow<'_, [u8]>> {
    match value {
        HeaderValue::Flag(flag) => Some(borrowed(if flag { "true" } else { "false" })),
        HeaderValue::Number(number) => Some(number.to_string().into_bytes().into()),
        value => value.bytes().map(Cow::from),
    }
}

pub(super) fn parse<T: std::str::FromStr>(bytes: &[u8]) -> Option<T> {
    std::str::from_utf8(bytes).ok()?.parse().ok()
}

/// A message with no header, whose body is out of reach.
struct Blank;

impl Headers for Blank {
    fn get(&self, _: &str) -> Option<HeaderValue<'_>> {
        None
    }

    fn visit<'a>(&'a self, _: &mut dyn FnMut(&'a str, HeaderValue<'a>)) {}
}

impl MessageView for Blank {
    const BROKER: Broker = Broker::Kafka;

    fn headers(&self) -> &dyn Headers {
        self
    }
}

pub fn unmarked_outcome(keys: &ReplyKeys) -> Outcome {
    let correlation_id = &ViewedId::default();
    let context = Context { message: &Blank, address: "", correlation_id, reply_to: None };
    Reader::new(&context, None).outcome(keys).unwrap_or(Outcome::Unreadable)
}
