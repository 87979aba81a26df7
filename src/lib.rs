pub mod backoff;
pub mod clock;
pub mod config;
pub mod model;
pub mod tls;
const USER_AGENT: &str = concat!("brokerscope/", env!("CARGO_PKG_VERSION"));
pub mod brokers;
pub mod http;
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
