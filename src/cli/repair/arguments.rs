//! The flags of `messages`, `dlq` and `jobs`.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use crate::cli::agent_flags::AgentFlags;
use crate::cli::text::local_time;
use crate::model::repair::Select;

#[derive(Debug, Subcommand)]
pub enum Messages {
    /// List or search a queue's waiting messages
    Browse(Browse),
    /// Show one message whole
    Show(Show),
    /// Copy messages to a file, and leave them in the queue
    Export(Export),
    /// Replay one dead letter with a changed body or headers
    Edit(Edit),
    /// Send a message, or restore an archive
    Send(Send),
    /// Move messages to another queue
    Move {
        /// The queue that they go to
        #[arg(long, value_name = "QUEUE")]
        to: String,
        #[command(flatten)]
        job: Job,
    },
    /// Send dead letters back to the queues that they came from
    Retry(Job),
    /// Archive and remove the selected messages
    Delete(Job),
    /// Archive and expire messages
    Expire(Job),
    /// Archive and remove all of a queue's messages
    Purge(Job),
}

#[derive(Debug, Subcommand)]
pub enum Dlq {
    /// List dead-letter and expiry queues
    List(Place),
    /// Group a queue's messages by origin and cause
    Groups {
        queue: String,
        #[command(flatten)]
        selection: Box<Selection>,
        #[command(flatten)]
        place: Place,
    },
    /// Copy dead letters to a file, and leave them in the queue
    Export(Export),
    /// Replay one dead letter with a changed body or headers
    Edit(Edit),
    /// Send dead letters back to the queues that they came from
    Replay(Job),
    /// Archive and remove dead letters
    Purge(Job),
}

#[derive(Debug, Args)]
pub struct Place {
    /// The broker's name, if the agent has several
    #[arg(long, value_name = "NAME")]
    pub broker: Option<String>,
    #[command(flatten)]
    pub agent: AgentFlags,
}

/// Which messages. All that is given must hold.
#[derive(Debug, Args)]
pub struct Selection {
    /// Only those whose readable body has this text
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    contains: Option<String>,
    /// Only those whose JSON body has this, such as customer.id=4711; repeat it for more
    #[arg(long, value_name = "PATH=VALUE")]
    field: Vec<String>,
    /// Only those with this header or property; repeat it for more
    #[arg(long, value_name = "NAME=VALUE")]
    header: Vec<String>,
    /// Only those whose cause or error has this text
    #[arg(long, value_name = "TEXT")]
    cause: Option<String>,
    /// Only this group of `dlq groups`, or those from this queue or address
    #[arg(long)]
    group: Option<String>,
    /// Only those that match this JMS selector; on RabbitMQ and Kafka, name = 'value' AND …
    #[arg(long)]
    filter: Option<String>,
    /// Only those dead-lettered from this time on (06:17), or this long ago (10m)
    #[arg(long, value_name = "TIME", value_parser = local_time)]
    died_since: Option<String>,
    /// Only those dead-lettered before this time
    #[arg(long, value_name = "TIME", value_parser = local_time)]
    died_until: Option<String>,
    /// Only those sent from this time on
    #[arg(long, value_name = "TIME", value_parser = local_time)]
    since: Option<String>,
    /// Only those sent before this time
    #[arg(long, value_name = "TIME", value_parser = local_time)]
    until: Option<String>,
    /// Only on this node
    #[arg(long, value_name = "HOST:PORT")]
    node: Option<String>,
}

impl From<Selection> for Select {
    fn from(selection: Selection) -> Self {
        let Selection {
            contains,
            field,
            header,
            cause,
            group,
            filter,
            died_since,
            died_until,
            since,
            until,
            node,
        } = selection;
        Self {
            contains,
            field,
            header,
            cause,
            group,
            filter,
            died_since,
            died_until,
            since,
            until,
            node,
            ..Self::default()
        }
    }
}

#[derive(Debug, Args)]
pub struct Export {
    pub queue: String,
    #[command(flatten)]
    pub selection: Selection,
    /// Only the first so many
    #[arg(long, short = 'n', value_name = "N")]
    pub limit: Option<String>,
    /// Write to this new file, instead of standard output
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub place: Place,
}

#[derive(Debug, Args)]
#[command(after_help = "With no change given, the body opens in $VISUAL or $EDITOR.")]
pub struct Edit {
    pub queue: String,
    /// The id that `browse` shows
    pub id: String,
    /// The new body, as text
    #[arg(long, value_name = "TEXT", conflicts_with = "body_file")]
    pub body: Option<String>,
    /// A file with the new body
    #[arg(long, value_name = "FILE")]
    pub body_file: Option<PathBuf>,
    /// A header to set, such as region=eu or retries:int=3; repeat it for more
    #[arg(long, short = 'H', value_name = "NAME[:TYPE]=VALUE")]
    pub header: Vec<String>,
    /// A header to leave out; repeat it for more
    #[arg(long, value_name = "NAME")]
    pub remove_header: Vec<String>,
    /// Only on this node
    #[arg(long, value_name = "HOST:PORT")]
    pub node: Option<String>,
    #[command(flatten)]
    pub run: JobFlags,
}

#[derive(Debug, Args)]
pub struct Browse {
    pub queue: String,
    #[command(flatten)]
    pub selection: Selection,
    /// How many to pass over; in a stream or a topic, the id to start from
    #[arg(long, value_name = "N")]
    pub offset: Option<String>,
    /// How many to show [default: 50]
    #[arg(long, short = 'n', value_name = "N")]
    pub limit: Option<String>,
    #[command(flatten)]
    pub place: Place,
}

#[derive(Debug, Args)]
pub struct Show {
    pub queue: String,
    /// The id that `browse` shows
    pub id: String,
    /// Write the body's exact bytes to this new file
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Only on this node
    #[arg(long, value_name = "HOST:PORT")]
    pub node: Option<String>,
    #[command(flatten)]
    pub place: Place,
}

#[derive(Debug, Args)]
#[command(group = clap::ArgGroup::new("content").required(true).args(["body", "body_file", "file"]))]
pub struct Send {
    pub queue: String,
    /// The text of a text message
    #[arg(long, value_name = "TEXT")]
    pub body: Option<String>,
    /// A file whose bytes are the body of a bytes message
    #[arg(long, value_name = "FILE")]
    pub body_file: Option<PathBuf>,
    /// An archive or an export, or messages as `show` and `browse` print them with --json
    #[arg(long, value_name = "FILE", conflicts_with_all = ["header", "content_type"])]
    pub file: Option<PathBuf>,
    /// Pass over this many of the file's messages, to carry on with a restore
    #[arg(long, value_name = "N", default_value_t = 0, requires = "file")]
    pub skip: usize,
    /// A header, such as region=eu or retries:int=3; repeat it for more
    #[arg(long, short = 'H', value_name = "NAME[:TYPE]=VALUE")]
    pub header: Vec<String>,
    #[arg(long, value_name = "TYPE")]
    pub content_type: Option<String>,
    /// On Kafka, the record's key
    #[arg(long, value_name = "TEXT", conflicts_with = "file")]
    pub key: Option<String>,
    /// Only check the messages
    #[arg(long)]
    pub dry_run: bool,
    /// Send only if this is the queue's name
    #[arg(long, value_name = "QUEUE")]
    pub confirm: Option<String>,
    #[command(flatten)]
    pub place: Place,
}

#[derive(Debug, Args)]
pub struct Job {
    pub queue: String,
    /// Only these messages, with commas between
    #[arg(long, alias = "id", value_name = "IDS", value_delimiter = ',')]
    pub ids: Option<Vec<String>>,
    #[command(flatten)]
    pub selection: Selection,
    /// Only the first so many
    #[arg(long, short = 'n', value_name = "N")]
    pub limit: Option<usize>,
    #[command(flatten)]
    pub run: JobFlags,
}

#[derive(Debug, Args)]
pub struct JobFlags {
    /// Also replay requests whose caller's deadline has passed
    #[arg(long)]
    pub include_stale: bool,
    /// On Kafka, also send records that have been replayed or moved before
    #[arg(long)]
    pub force: bool,
    /// Only preview; `jobs start` can run it later
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub confirmation: Confirmation,
    #[command(flatten)]
    pub place: Place,
}

#[derive(Debug, Args)]
pub struct Confirmation {
    /// The queue's name again; on a terminal it is asked for
    #[arg(long, value_name = "QUEUE")]
    pub confirm: Option<String>,
    /// Allow more messages than safety.bulk_cap
    #[arg(long)]
    pub override_cap: bool,
    /// At most this many messages a second; 0 lifts the limit
    #[arg(long, value_name = "N")]
    pub rate: Option<u32>,
    /// Return once it has started
    #[arg(long)]
    pub detach: bool,
}

#[derive(Debug, Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Jobs {
    #[command(subcommand)]
    pub command: Option<JobCommand>,
    /// Only jobs in these states, such as failed,interrupted
    #[arg(long, value_name = "STATES")]
    pub state: Option<String>,
    /// Only the jobs of this queue
    #[arg(long)]
    pub queue: Option<String>,
    /// How many to show
    #[arg(long, short = 'n', value_name = "N", default_value = "20")]
    pub limit: Option<String>,
    /// Carry on from an earlier page
    #[arg(long)]
    pub cursor: Option<String>,
    #[command(flatten)]
    pub agent: AgentFlags,
}

#[derive(Debug, Subcommand)]
pub enum JobCommand {
    /// Show a job, and the messages that it skipped or is in doubt about
    Show(JobName),
    /// Start a planned job, or resume one that has stopped
    #[command(visible_alias = "resume")]
    Start {
        #[command(flatten)]
        job: JobName,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Stop a job after the batch that is under way
    Cancel(JobName),
    /// Put back the messages that a delete or a purge has removed
    Undo {
        #[command(flatten)]
        job: JobName,
        /// Only preview; `jobs start` can run it later
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Download the messages that a job has archived
    Archive {
        #[command(flatten)]
        job: JobName,
        /// Write to this new file, instead of standard output
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

#[derive(Debug, Args)]
pub struct JobName {
    pub id: String,
    #[command(flatten)]
    pub agent: AgentFlags,
}
