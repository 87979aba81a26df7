//! Shows on a terminal that a slow call is under way, and how far it has got.

use std::convert::Infallible;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A call that ends sooner shows nothing.
pub const DELAY: Duration = Duration::from_millis(700);
pub const POLL: Duration = Duration::from_millis(200);

/// A bar that is erased when it is dropped. `counts` is the part of its template after the bar.
pub fn bar(length: u64, counts: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{bar:40}} {counts}"));
    let bar = ProgressBar::new(length).with_finish(ProgressFinish::AndClear);
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

/// Shows a spinner with `words` once `work` has taken a moment.
pub async fn waiting<T>(words: &'static str, work: impl Future<Output = T>) -> T {
    let spin = async {
        tokio::time::sleep(DELAY).await;
        let spinner =
            ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear).with_message(words);
        loop {
            spinner.tick();
            tokio::time::sleep(POLL).await;
        }
    };
    alongside(work, spin).await
}

/// Runs `display` for as long as `work` takes.
pub async fn alongside<T>(
    work: impl Future<Output = T>,
    display: impl Future<Output = Infallible>,
) -> T {
    tokio::select! {
        outcome = work => outcome,
        never = display => match never {},
    }
}
