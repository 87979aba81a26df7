//! Serves every route under `agent.base_path`.
//!
//! A route also answers without the base path, for probes and for proxies that remove the path.

use axum::extract::Request;

pub fn strip(base_path: &str, mut request: Request) -> Request {
    let target = request.uri().path_and_query().filter(|_| !base_path.is_empty());
    let rest = target.and_then(|target| target.as_str().strip_prefix(base_path));
    let stripped = rest.and_then(|rest| match rest.chars().next() {
        Some('/') => rest.parse().ok(),
        None | Some('?') => format!("/{rest}").parse().ok(),
        Some(_) => None,
    });
    if let Some(uri) = stripped {
        *request.uri_mut() = uri;
    }
    request
}
