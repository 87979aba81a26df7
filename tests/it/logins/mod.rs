//! Logins other than a password, against the real brokers and credential services on loopback.

mod issuer;
mod kafka;
mod msk;
mod rabbitmq;
mod server;
