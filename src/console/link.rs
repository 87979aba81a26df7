//! URLs within the console. Names go in the query, where a slash or `..` has no special meaning.

use std::fmt;
use std::sync::Arc;

use maud::Render;
use url::form_urlencoded::byte_serialize;

tokio::task_local! {
    /// `agent.base_path`, while a page is rendered.
    pub static BASE_PATH: Arc<str>;
}

/// Its `Display` is the path as the router has it. In markup, it starts with the base path.
#[derive(Clone, Debug)]
pub struct Link {
    path: String,
    query: Vec<(String, String)>,
}

impl Link {
    pub fn to(path: impl Into<String>) -> Self {
        Self { path: path.into(), query: Vec::new() }
    }

    /// Builds a path from `segments`, percent-encoding each.
    pub fn to_segments(segments: &[&str]) -> Self {
        let encode =
            |it| percent_encoding::utf8_percent_encode(it, percent_encoding::NON_ALPHANUMERIC);
        Self::to(segments.iter().map(|segment| format!("/{}", encode(segment))).collect::<String>())
    }

    pub fn route(broker: &str, address: &str) -> Self {
        Self::to("/route").with("broker", broker).with("route", address)
    }

    pub fn queue(page: &str, broker: &str, queue: &str) -> Self {
        Self::to(page).with("broker", broker).with("queue", queue)
    }

    pub fn flow(id: &str) -> Self {
        Self::to_segments(&["flows", id])
    }

    pub fn job(id: &str) -> Self {
        Self::to_segments(&["jobs", id])
    }

    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.query.push((name.to_owned(), value.to_string()));
        self
    }

    pub fn maybe(self, name: &str, value: Option<impl ToString>) -> Self {
        match value {
            Some(value) => self.with(name, value),
            None => self,
        }
    }

    /// The URL that a browser asks for.
    pub fn public(&self) -> String {
        format!("{}{self}", BASE_PATH.try_with(Arc::clone).unwrap_or_default())
    }

    pub fn without(mut self, name: &str) -> Self {
        self.query.retain(|(key, _)| key != name);
        self
    }
}

impl fmt::Display for Link {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let encode = |text: &str| byte_serialize(text.as_bytes()).collect::<String>();
        formatter.write_str(&self.path)?;
        self.query.iter().enumerate().try_for_each(|(index, (name, value))| {
            let separator = if index == 0 { '?' } else { '&' };
            write!(formatter, "{separator}{}={}", encode(name), encode(value))
        })
    }
}

impl Render for Link {
    fn render_to(&self, buffer: &mut String) {
        self.public().render_to(buffer);
    }
}
