//! Who the console answers, with no broker and no browser.

use reqwest::blocking::{Client, RequestBuilder};
use reqwest::header::{COOKIE, ORIGIN};
use tokio_tungstenite::tungstenite::{self, client::IntoClientRequest};

use crate::support::agent::{Agent, config, route};
use crate::support::{assert_says, free_port, until};

const PAGES: [&str; 19] = [
    "/",
    "/map",
    "/export?queue=a",
    "/edit?queue=a&id=1",
    "/archive?job=1",
    "/route?route=a",
    "/flows",
    "/flows/0123456789abcdef",
    "/search?q=a",
    "/live",
    "/queues",
    "/queue?queue=a",
    "/message?queue=a&id=1",
    "/download?queue=a&id=1",
    "/send?queue=a",
    "/dlq",
    "/jobs",
    "/audit",
    "/topology",
];
const FORMS: [&str; 7] = [
    "/edit?queue=a&id=1",
    "/jobs/1?undo=1",
    "/taps/start?tap=a&for=1m",
    "/taps/stop?tap=a",
    "/send?queue=a",
    "/jobs?queue=a&action=purge",
    "/jobs/1?cancel=1",
];

fn start(section: &str) -> Agent {
    let agent = Agent::with_config(&config(&[format!("tcp://127.0.0.1:{}", free_port())], section));
    until(|| agent.request("/readyz").send().is_ok_and(|it| it.status() == 200), |is_up| *is_up);
    agent
}

fn form(agent: &Agent, path: &str, origin: &str) -> RequestBuilder {
    let client = Client::builder().redirect(reqwest::redirect::Policy::none()).build().unwrap();
    client.post(format!("{}{path}", agent.url)).header("origin", origin)
}

fn status(request: RequestBuilder) -> u16 {
    request.send().unwrap().status().as_u16()
}

#[test]
fn with_tokens_every_page_needs_a_sign_in_and_every_change_the_admins() {
    let agent = start("[agent]\ntoken = 'read-token'\nadmin_token = 'change-token'");
    let sign_in = |token: &str| {
        let request = form(&agent, "/login?next=//other.example", &agent.url);
        let answer = request.body(format!("token={token}")).send().unwrap();
        assert_eq!(answer.headers()["location"], "/");
        let cookie = answer.headers()["set-cookie"].to_str().unwrap();
        assert!(cookie.contains("HttpOnly") && !cookie.contains(token), "{cookie}");
        cookie.split(';').next().unwrap().to_owned()
    };
    let (reader, admin) = (sign_in("read-token"), sign_in("change-token"));
    for path in PAGES {
        let signed_in = || agent.request(path).header("cookie", &reader);
        assert_eq!(status(agent.request(path)), 401, "{path}");
        assert_eq!(status(signed_in().header("host", "rebound.example")), 401, "{path}");
        let page = signed_in().send().unwrap();
        assert_says(
            page.headers()["content-security-policy"].to_str().unwrap(),
            &["default-src 'none'"],
        );
        let page = page.text().unwrap();
        assert!(page.contains("Sign out") && !page.contains("-token"), "{page}");
    }
    assert_eq!(status(agent.request("brokers").header("cookie", &admin)), 401);
    for path in FORMS {
        let sent = |origin, cookie| status(form(&agent, path, origin).header("cookie", cookie));
        assert_eq!(
            [sent(&agent.url, ""), sent(&agent.url, &reader), sent("http://other.example", &admin)],
            [401, 403, 403],
            "{path}"
        );
        assert!(![401, 403].contains(&sent(&agent.url, &admin)), "{path}");
    }
}

#[test]
fn with_no_token_no_other_site_or_host_name_is_served() {
    let agent = start("");
    for path in PAGES {
        assert_eq!(status(agent.request(path).header("host", "rebound.example")), 403, "{path}");
    }
    for path in FORMS {
        assert_eq!(status(form(&agent, path, "http://other.example")), 403, "{path}");
    }
    assert_eq!(agent.get("audit")["entries"], serde_json::json!([]));
    let feed = |origin: &str| status(agent.request("/live/feed").header("origin", origin));
    assert_eq!([feed("http://other.example"), feed(&agent.url)], [403, 400]);
    assert_eq!(status(agent.request("brokers").header("sec-fetch-site", "cross-site")), 403);
}

#[test]
fn signing_out_ends_that_session_and_its_feed_also_after_a_restart() {
    let mut agent = start("[agent]\ntoken = 'read-token'");
    let sign_in = || {
        let answer = form(&agent, "/login", &agent.url).body("token=read-token").send().unwrap();
        answer.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap().to_owned()
    };
    let (ended, other) = (sign_in(), sign_in());
    let mut request =
        format!("{}/live/feed", agent.url.replace("http", "ws")).into_client_request().unwrap();
    request
        .headers_mut()
        .extend([(COOKIE, ended.parse().unwrap()), (ORIGIN, agent.url.parse().unwrap())]);
    let (mut feed, _) = tungstenite::connect(request).unwrap();
    assert_says(feed.read().unwrap(), &["heartbeat"]);

    assert_eq!(status(form(&agent, "/logout", &agent.url).header("cookie", &ended)), 303);
    until(|| feed.read().is_err(), |has_ended| *has_ended);
    let statuses = |agent: &Agent| {
        [&ended, &other].map(|it| {
            agent.request("/jobs").header("cookie", it).send().ok().map(|it| it.status().as_u16())
        })
    };
    assert_eq!(statuses(&agent), [Some(401), Some(200)]);
    agent.process.end("TERM");
    agent.spawn_again();
    assert_eq!(until(|| statuses(&agent), |it| it[0].is_some()), [Some(401), Some(200)]);
}

#[test]
fn under_a_base_path_every_link_redirect_and_cookie_stays_under_it() {
    let agent = start("[agent]\nadmin_token = 'change-token'\nbase_path = '/ops/scope/'");
    let answer = form(&agent, "/ops/scope/login?next=/jobs", &agent.url)
        .body("token=change-token")
        .send()
        .unwrap();
    assert_eq!(answer.headers()["location"], "/ops/scope/jobs");
    let cookie = answer.headers()["set-cookie"].to_str().unwrap();
    assert_says(cookie, &["Path=/ops/scope;"]);
    for path in PAGES.into_iter().chain(["", "/flows/", "/nothing"]) {
        let request = agent.request(&format!("/ops/scope{path}")).header("accept", "text/html");
        let page = request.header("cookie", cookie.split(';').next().unwrap()).send().unwrap();
        assert!(page.url().path().starts_with("/ops/scope"), "{path}");
        let page = page.text().unwrap();
        assert_says(&page, &["Sign out"]);
        let stray = page.split("=\"/").skip(1).find(|target| !target.starts_with("ops/scope/"));
        assert_eq!(stray, None, "{path}");
    }
    assert_eq!(agent.get("/ops/scope/api/v1/brokers")["brokers"][0]["name"], "main");
}

#[test]
fn a_name_that_matches_nothing_is_an_error_that_lists_those_that_exist() {
    let agent = start(&route("orders.request", "1s"));
    for command in ["stats", "flows", "map"] {
        assert_says(agent.refused(&[command, "--broker", "mian"]), &["mian", "main"]);
        assert_says(agent.refused(&[command, "--route", "orders"]), &["is not a route"]);
    }
    agent.command(&["flows", "--route", "orders.request ", "--since", "00:00", "--until", "now"]);
}
