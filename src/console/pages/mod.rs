//! One module for each page, with the forms that it sends.

mod address;
pub mod audit;
pub mod dead_letters;
mod diagram;
pub mod edit;
pub mod flow;
pub mod flows;
pub mod job;
pub mod jobs;
pub mod live;
pub mod login;
pub mod map;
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

mod job_messages;
mod map_links;
mod map_picture;
mod reading;
mod search;
mod trends;
