//! Makes a form act once, however often a browser submits it after a reload or a double click.
//!
//! Each rendered form carries a token. A submission with a known token and the same contents gets
//! the first submission's result. Only the latest results are kept, and only in memory, so a form
//! is refused if it is old enough for its result to have been evicted or lost in a restart.

use std::collections::VecDeque;
use std::sync::Mutex;

use axum::http::StatusCode;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use maud::{Markup, html};

use super::request::Visitor;
use crate::api::Problem;
use crate::model::Timestamp;
use crate::model::ids::hash;
use crate::{clock, lock};

const MAX_REMEMBERED: usize = 1_000;

const TOKEN: &str = "once";

/// The hidden field that identifies one rendering of a form.
pub fn field() -> Markup {
    html! { input type="hidden" name=(TOKEN) value=(new_token()); }
}

pub fn token(visit: &Visitor) -> String {
    visit.get(TOKEN).map_or_else(new_token, str::to_owned)
}

/// The time and a random number.
fn new_token() -> String {
    format!("{}-{}", clock::now().0, uuid::Uuid::new_v4().simple())
}

type Answer<T> = Shared<BoxFuture<'static, Result<T, Problem>>>;

pub struct Submissions<T>(Mutex<Remembered<T>>);

struct Remembered<T> {
    /// A form rendered up to this time may have been submitted without `answers` showing it.
    forgotten_through: Timestamp,
    /// Oldest first, each with a hash of its token and contents, and the time in its token.
    answers: VecDeque<(u64, Timestamp, Answer<T>)>,
}

pub struct Submitted<T> {
    pub answer: Result<T, Problem>,
    /// The answer is that of an earlier submission.
    pub is_repeat: bool,
}

impl<T: Clone + Send + Sync + 'static> Submissions<T> {
    pub fn since(start: Timestamp) -> Self {
        Self(Mutex::new(Remembered { forgotten_through: start, answers: VecDeque::new() }))
    }

    /// Runs `action`, unless the form with this token has been submitted with the same contents.
    pub async fn run(
        &self,
        token: &str,
        contents: &[u8],
        action: impl Future<Output = Result<T, Problem>> + Send + 'static,
    ) -> Submitted<T> {
        match self.find_or_start(token, contents, action) {
            Some((answer, is_repeat)) => Submitted { answer: answer.await, is_repeat },
            None => {
                let detail = "nothing was done: this form is too old to tell whether it was submitted before, as after a restart of the agent; if it was not, submit it again";
                Submitted {
                    answer: Err(Problem::new(StatusCode::CONFLICT, detail)),
                    is_repeat: false,
                }
            }
        }
    }

    /// Returns the answer and whether this is a repeat, or `None` if the token is too old or
    /// malformed.
    fn find_or_start(
        &self,
        token: &str,
        contents: &[u8],
        action: impl Future<Output = Result<T, Problem>> + Send + 'static,
    ) -> Option<(Answer<T>, bool)> {
        let key = hash(hash(0, token.as_bytes()), contents);
        let shown_at = Timestamp(token.split_once('-')?.0.parse().ok()?).min(clock::now());
        let mut remembered = lock(&self.0);
        if let Some((.., answer)) = remembered.answers.iter().find(|(known, ..)| *known == key) {
            return Some((answer.clone(), true));
        }
        if shown_at <= remembered.forgotten_through {
            return None;
        }
        // Run in a separate task, because a second click cancels the first click's request.
        let answer = tokio::spawn(action).map(|ended| {
            let detail = "it is not known whether this was done; see the audit log";
            ended.unwrap_or_else(|_| Err(Problem::new(StatusCode::INTERNAL_SERVER_ERROR, detail)))
        });
        let answer = answer.boxed().shared();
        remembered.answers.push_back((key, shown_at, answer.clone()));
        if remembered.answers.len() > MAX_REMEMBERED
            && let Some((_, shown_at, _)) = remembered.answers.pop_front()
        {
            remembered.forgotten_through = remembered.forgotten_through.max(shown_at);
        }
        Some((answer, false))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_form_acts_once_and_is_refused_once_it_is_forgotten() {
        let submissions = Submissions::since(Timestamp(10));
        let submit = async |token: &str, contents: &str, number: usize| {
            let submitted =
                submissions.run(token, contents.as_bytes(), async move { Ok(number) }).await;
            (submitted.answer.map_err(|problem| problem.status), submitted.is_repeat)
        };
        assert_eq!(submit("20-a", "x", 1).await, (Ok(1), false));
        assert_eq!(submit("20-a", "x", 2).await, (Ok(1), true));
        assert_eq!(submit("20-a", "edited", 3).await, (Ok(3), false));
        assert_eq!(submit("9-a", "x", 4).await, (Err(409), false));
        for number in 0..MAX_REMEMBERED {
            assert_eq!(submit(&format!("30-{number}"), "x", number).await, (Ok(number), false));
        }
        assert_eq!(submit("20-a", "x", 5).await, (Err(409), false));
    }
}
