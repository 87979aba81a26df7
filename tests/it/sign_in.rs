//! Who the console answers, with no broker and no browser.

use reqwest::blocking::{Client, RequestBuilder};

use crate::support::agent::{Agent, config};
use crate::support::{assert_says, free_port, until};

const PAGES: [&str; 15] = [
    "/",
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
const FORMS: [&str; 5] = [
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
