//! One module for each page, with the forms that it sends.

pub mod audit;
pub mod dead_letters;
mod diagram;
pub mod flow;
pub mod flows;
pub mod job;
pub mod jobs;
pub mod live;
pub mod login;
pub mod message;
pub mod overview;
pub mod place;
pub mod planner;
pub mod queue;
pub mod queues;
pub mod route;
pub mod send;
pub mod taps;
pub mod topology;

mod reading;
mod trends;
