use std::net::TcpListener;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};

use reqwest::Method;
use serde_json::{Value, json};

use super::agent::Agent;
use super::nodes::Nodes;
use super::until;
use super::workload::{Workload, encoded};

pub const QUICK_STATISTICS: &str = "--stats-interval 1000";

/// One node, or three. Node 0 of three is their balancer.
pub struct Rabbit {
    pub nodes: Nodes,
    port: u16,
    options: String,
}

impl Rabbit {
    /// Tests keep apart on it by their virtual hosts.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Rabbit> = OnceLock::new();
        SHARED.get_or_init(|| Self::start("shared", &format!("--tls --logins {QUICK_STATISTICS}")))
    }

    pub fn shared_3_13() -> &'static Self {
        static SHARED: OnceLock<Rabbit> = OnceLock::new();
        SHARED.get_or_init(|| Self::start("3.13", &format!("--version 3.13 {QUICK_STATISTICS}")))
    }

    pub fn shared_4_1() -> &'static Self {
        static SHARED: OnceLock<Rabbit> = OnceLock::new();
        SHARED.get_or_init(|| Self::start("4.1", &format!("--version 4.1 {QUICK_STATISTICS}")))
    }

    /// For one test at a time, which leaves all three running.
    pub fn cluster() -> MutexGuard<'static, Self> {
        static CLUSTER: LazyLock<Mutex<Rabbit>> = LazyLock::new(|| {
            Rabbit::start("cluster", &format!("--nodes 3 --unreachable-names {QUICK_STATISTICS}"))
                .into()
        });
        CLUSTER.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn start(name: &str, options: &str) -> Self {
        let port = free_ports();
        Self {
            nodes: Nodes::start("rabbitmq", name, port, options),
            port,
            options: options.to_owned(),
        }
    }

    pub fn amqp_port(&self, node: u16) -> u16 {
        self.port + node
    }

    pub fn stream_port(&self, node: u16) -> u16 {
        self.port + 10 + node
    }

    /// Served only if the plugin `stomp` is enabled.
    pub fn stomp_port(&self, node: u16) -> u16 {
        self.port + 7 + node
    }

    pub fn http_port(&self, node: u16) -> u16 {
        self.port + 20 + node
    }

    /// Null for what does not exist.
    #[track_caller]
    pub fn call(&self, node: u16, method: Method, path: &str, body: Value) -> Value {
        static CLIENT: LazyLock<reqwest::blocking::Client> = LazyLock::new(Default::default);
        let request =
            CLIENT.request(method, format!("http://127.0.0.1:{}/api/{path}", self.http_port(node)));
        let request = if body.is_null() { request } else { request.json(&body) };
        let answer = request.basic_auth("guest", Some("guest")).send().unwrap();
        match answer.status() {
            status if status.is_success() => answer.json().unwrap_or_default(),
            status if status == 404 && body.is_null() => Value::Null,
            status => panic!("{path}: {status} {}", answer.text().unwrap()),
        }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.call(1, Method::GET, path, Value::Null)
    }

    #[track_caller]
    pub fn put(&self, path: &str, body: Value) {
        self.call(1, Method::PUT, path, body);
    }

    pub fn vhost(&self, name: &str) -> Vhost<'_> {
        let vhost = Vhost { rabbit: self, name: name.to_owned(), path: encoded(name) };
        self.put(&format!("vhosts/{}", vhost.path), json!({}));
        vhost
    }
}

/// A hundred, from below those of `free_port`.
fn free_ports() -> u16 {
    static HANDED_OUT: AtomicU32 = AtomicU32::new(0);
    let next = || {
        (10_000 + (std::process::id() * 7 + HANDED_OUT.fetch_add(1, Ordering::Relaxed)) % 100 * 100)
            as u16
    };
    std::iter::repeat_with(next)
        .find(|first| {
            (*first..first + 100).all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        })
        .unwrap()
}

pub struct Vhost<'a> {
    pub rabbit: &'a Rabbit,
    pub name: String,
    /// Its name in a URL.
    pub path: String,
}

impl Vhost<'_> {
    pub fn config(&self, user: &str, rest: &str) -> String {
        format!("{}{rest}\n[safety]\nmanagement_rate = 200", self.section(user))
    }

    /// A broker section for a user whose password is its name. A cluster is reached through its
    /// balancer, but for the management API.
    pub fn section(&self, user: &str) -> String {
        let (rabbit, entry) = (self.rabbit, u16::from(self.rabbit.nodes.count == 1));
        let management: Vec<_> = (1..=rabbit.nodes.count)
            .map(|node| format!("http://127.0.0.1:{}", rabbit.http_port(node)))
            .collect();
        format!(
            "[[broker]]\nurls = ['amqp://{user}:{user}@127.0.0.1:{}/{}']\nmanagement_urls = {management:?}\n\
             stream_urls = ['rabbitmq-stream://127.0.0.1:{}']\nsample_interval = '500ms'\n",
            rabbit.amqp_port(entry),
            self.path,
            rabbit.stream_port(entry),
        )
    }

    #[track_caller]
    pub fn agent(&self, rest: &str) -> Agent {
        Agent::with_config(&self.config("guest", rest)).with_status("OBSERVING")
    }

    pub fn workload(&self) -> Workload {
        let options = self.rabbit.options.is_empty().then_some("--tuned");
        let place = [("port", self.rabbit.amqp_port(1).to_string()), ("vhost", self.name.clone())];
        Workload::start("rabbitmq-workload", options.as_slice(), &place)
    }

    #[track_caller]
    pub fn put(&self, kind: &str, name: &str, body: Value) {
        self.rabbit.put(&format!("{kind}/{}/{}", self.path, encoded(name)), body);
    }

    pub fn delete(&self, kind: &str, name: &str) {
        self.rabbit.call(
            1,
            Method::DELETE,
            &format!("{kind}/{}/{}", self.path, encoded(name)),
            Value::Null,
        );
    }

    #[track_caller]
    pub fn queue(&self, name: &str, arguments: Value) {
        self.put("queues", name, json!({"durable": true, "arguments": arguments}));
    }

    /// A stream is led by the node that it is declared on. Its name is percent-encoded.
    pub fn stream_on(&self, stream: &str, node: u16, members: usize) {
        let arguments = json!({"x-queue-type": "stream", "x-queue-leader-locator": "client-local", "x-initial-cluster-size": members});
        let path = format!("queues/{}/{stream}", self.path);
        self.rabbit.call(
            node,
            Method::PUT,
            &path,
            json!({"durable": true, "arguments": arguments}),
        );
        until(
            || self.rabbit.get(&path),
            |it| {
                it["leader"] == format!("rabbit{node}@localhost")
                    && it["online"].as_array().is_some_and(|all| all.len() == members)
            },
        );
    }

    /// Makes the exchange, if it is not there, and binds the queue to it.
    #[track_caller]
    pub fn bind(&self, exchange: &str, kind: &str, key: &str, queue: &str) {
        self.put("exchanges", exchange, json!({"type": kind}));
        self.rabbit.call(
            1,
            Method::POST,
            &format!("bindings/{}/e/{exchange}/q/{queue}", self.path),
            json!({"routing_key": key}),
        );
    }

    /// A user with one pattern for each of configure, write and read.
    pub fn user(&self, name: &str, tags: &str, [configure, write, read]: [&str; 3]) {
        self.rabbit.put(&format!("users/{name}"), json!({"password": name, "tags": tags}));
        self.put(
            "permissions",
            name,
            json!({"configure": configure, "write": write, "read": read}),
        );
    }

    /// By node.
    pub fn tracing(&self) -> Vec<bool> {
        let path = format!("vhosts/{}", self.path);
        (1..=self.rabbit.nodes.count)
            .map(|node| self.rabbit.call(node, Method::GET, &path, Value::Null)["tracing"] == true)
            .collect()
    }

    /// Waits until tracing is off, and no queue, exchange or parameter of an agent is left. A replay
    /// exchange stays for as long as its target, since a copy that dies again names it.
    #[track_caller]
    pub fn wait_until_clean(&self) {
        let leftovers = || {
            let names = |objects: Vec<Value>| {
                Vec::from_iter(objects.iter().map(|it| it["name"].as_str().unwrap().to_owned()))
            };
            let list = |path: &str| self.rabbit.get(path).as_array().unwrap().clone();
            let [queues, mut exchanges] = ["queues", "exchanges"]
                .map(|kind| names(list(&format!("{kind}/{}?columns=name", self.path))));
            exchanges.retain(|name| {
                let target = name.strip_prefix("brokerscope.replay.");
                !target.is_some_and(|target| queues.iter().any(|queue| queue == target))
            });
            let mut parameters = list("global-parameters");
            parameters.retain(|it| it["value"]["vhost"] == *self.name);
            let mut objects = [queues, exchanges, names(parameters)].concat();
            objects.retain(|name| name.starts_with("brokerscope."));
            (self.tracing(), objects)
        };
        until(leftovers, |(tracing, objects)| !tracing.contains(&true) && objects.is_empty());
    }
}
