//! What the console's forms do when they are submitted as a browser would.

use std::sync::Barrier;

use serde_json::{Value, json};

use crate::support::agent::{Agent, route};
use crate::support::kafka::Kafka;
use crate::support::rabbitmq::Rabbit;
use crate::support::workload::Workload;
use crate::support::{assert_says, until};

/// A page, after any redirect.
struct Page<'a> {
    agent: &'a Agent,
    status: u16,
    path: String,
    html: String,
}

type Fields = Vec<(String, String)>;

fn attribute(tag: &str, name: &str) -> Option<String> {
    let value = tag.split_once(&format!(" {name}=\""))?.1.split('"').next()?;
    Some(value.replace("&amp;", "&"))
}

impl<'a> Page<'a> {
    fn of(agent: &'a Agent, request: reqwest::blocking::RequestBuilder) -> Self {
        let response = request.header("sec-fetch-site", "same-origin").send().unwrap();
        let (status, path) = (response.status().as_u16(), response.url().path().to_owned());
        Self { agent, status, path, html: response.text().unwrap() }
    }

    fn open(agent: &'a Agent, path: &str) -> Self {
        Self::of(agent, agent.request(path))
    }

    /// Its words, without the markup.
    fn text(&self) -> String {
        let texts = self.html.split('<').filter_map(|part| Some(part.split_once('>')?.1));
        Vec::from_iter(texts.flat_map(str::split_whitespace)).join(" ")
    }

    /// Where the button with these words leads, and the fields of its form as they are shown.
    #[track_caller]
    fn form_of(&self, button: &str) -> (String, Fields) {
        let end = self.html.find(&format!(">{button}</button>")).expect(&self.html);
        let tag = self.html[..end].rsplit('<').next().unwrap();
        let id = attribute(tag, "form");
        let anchor = id.map_or(end, |id| self.html.find(&format!(" id=\"{id}\"")).unwrap());
        let form = &self.html[self.html[..anchor].rfind("<form").unwrap()..];
        let form = form.split("</form>").next().unwrap();
        let tags = |html: &'_ str| -> Vec<String> {
            html.split("<input")
                .skip(1)
                .map(|it| it.split('>').next().unwrap().to_owned())
                .collect()
        };
        let id = attribute(form.split('>').next().unwrap(), "id");
        let outside =
            tags(&self.html).into_iter().filter(|it| id.is_some() && attribute(it, "form") == id);
        let is_sent = |tag: &String| {
            let is_choice = matches!(attribute(tag, "type").as_deref(), Some("checkbox" | "radio"));
            !is_choice || tag.contains(" checked")
        };
        let inputs = outside.chain(tags(form)).filter(is_sent);
        let fields = inputs.filter_map(|it| attribute(&it, "name").zip(attribute(&it, "value")));
        (attribute(tag, "formaction").or(attribute(form, "action")).unwrap(), fields.collect())
    }

    /// Presses a button, with `typed` added to what its form shows.
    #[track_caller]
    fn press(&self, button: &str, typed: &[(&str, &str)]) -> Self {
        let (action, mut fields) = self.form_of(button);
        fields.retain(|(name, _)| name == "id" || typed.iter().all(|(own, _)| own != name));
        let mut body = url::form_urlencoded::Serializer::new(String::new());
        let body = body.extend_pairs(fields).extend_pairs(typed).finish();
        let request = reqwest::blocking::Client::new().post(format!("{}{action}", self.agent.url));
        Self::of(self.agent, request.body(body))
    }

    /// The ids of the messages of the job that this page shows, each with its state.
    #[track_caller]
    fn selected(&self) -> Vec<String> {
        assert!(self.path.starts_with("/jobs/"), "{}", self.html);
        let listed = self.agent.get(&format!("{}/messages", &self.path[1..]))["messages"].take();
        let shown = |it: &Value| format!("{} {}", it["id"], it["state"]).replace('"', "");
        listed.as_array().unwrap().iter().map(shown).collect()
    }
}

fn start(routes: &str) -> (Agent, Workload) {
    (Kafka::shared().agent(routes), Kafka::shared().workload())
}

#[test]
fn a_second_preview_of_one_stale_message_takes_only_that_message() {
    let (agent, mut workload) = start(&route("forms.stale", "1s"));
    let origin = "dlq_original_topic:forms.stale,dlq_original_partition:0,dlq_original_offset:{n}";
    workload.run(&format!(
        "topic name=forms.stale\ntopic name=forms.stale.dlq
        produce topic=forms.stale.dlq count=3 timestamp=1000 headers={origin},kafka_replyTopic:r,kafka_correlationId:{{n}}"
    ));
    let message = Page::open(&agent, "/message?queue=forms.stale.dlq&id=1");
    let first = message.press("Preview a replay", &[]);
    assert_eq!(first.selected(), ["1 SKIPPED"]);
    assert_eq!(first.press("Preview with those too", &[]).selected(), ["1 PENDING"]);
}

#[test]
fn ticks_outlast_paging_and_no_tick_never_means_every_message() {
    let (agent, mut workload) = start(&route("nothing", "1s"));
    workload
        .run("topic name=forms.paged\ntopic name=forms.other\nproduce topic=forms.paged count=60");
    let first = Page::open(&agent, "/queue?queue=forms.paged");
    let moving = [("action", "move"), ("target", "forms.other")];
    let third = first.press("Next", &[("id", "3")]).press("Next", &[("id", "30")]);
    assert_says(&third.html, &["message 59", "Ticked on other pages"]);
    for page in [&third, &third.press("First", &[])] {
        assert_eq!(page.press("Preview", &moving).selected(), ["3 PENDING", "30 PENDING"]);
    }
    let all = [&moving[..], &[("scope", "all")]].concat();
    assert_eq!(third.press("Preview", &all).selected().len(), 2);

    let unticked = first.press("Next", &[]).press("Preview", &[("action", "purge")]);
    assert_eq!((unticked.status, unticked.html.contains("no message is ticked")), (400, true));
    assert_eq!(first.press("Preview", &all).selected().len(), 60);
}

#[test]
fn a_reload_or_a_double_click_sends_once_and_a_mistyped_header_sends_nothing() {
    let (mut agent, mut workload) = start(&route("nothing", "1s"));
    workload.run("topic name=forms.sent");
    let mut count = || workload.run("offsets topic=forms.sent")["partitions"][0]["high"].take();
    let form = Page::open(&agent, "/send?queue=forms.sent");
    for line in ["ok:bool=true", "n:integer=3", "m: int=4", "retries = 3", "=x"] {
        let refused = form.press("Send", &[("body", "a"), ("headers", line)]);
        assert_eq!(refused.status, 400);
        assert_says(refused.html, &["string, boolean, byte, short, int"]);
    }
    assert_eq!(count(), json!(0));

    let together = Barrier::new(2);
    let click = || {
        together.wait();
        assert_says(form.press("Send", &[("body", "a")]).html, &["Sent to"]);
    };
    std::thread::scope(|scope| {
        scope.spawn(click);
        click();
    });
    let reloaded = form.press("Send", &[("body", "a")]);
    assert_says(&reloaded.html, &["Sent to", "nothing more was sent"]);
    assert_eq!(count(), json!(1));
    reloaded.press("Send", &[("body", "a")]);
    assert_eq!(count(), json!(2));

    let Page { html, status, path, .. } = form;
    agent.process.end("TERM");
    agent.start_again();
    let old_form = Page { agent: &agent, status, path, html };
    assert_eq!((old_form.press("Send", &[("body", "a")]).status, count()), (409, json!(2)));
}

#[test]
fn a_jobs_page_counts_the_messages_that_died_again() {
    let (agent, mut workload) = start(&route("nothing", "1s"));
    workload.run(
        "topic name=forms.failing\ntopic name=forms.failing-dlt
        produce topic=forms.failing-dlt count=3 headers=dlq_original_topic:forms.failing
        responder name=broken queue=forms.failing mode=fail",
    );
    let job =
        agent.run_job(&agent.preview(json!({"action": "replay", "queue": "forms.failing-dlt"})));
    let page = Page::open(&agent, &format!("/jobs/{}", job["id"].as_str().unwrap()));
    assert_says(page.text(), &["Failed", "Done 3 Skipped 0 In doubt 0 Died again 3"]);
}

#[test]
fn a_quorum_queue_that_cannot_be_browsed_still_offers_its_jobs() {
    let vhost = Rabbit::shared().vhost("forms-quorum");
    vhost.queue("dead", json!({"x-queue-type": "quorum"}));
    vhost.queue("parked", json!({}));
    let mut workload = vhost.workload();
    workload.run("fill queue=dead count=3");
    workload.wait_for_queue("dead", "ready", 3);
    let agent = Agent::with_config(&vhost.section("guest")).with_status("OBSERVING");
    for path in ["/queue", "/dlq/groups"] {
        let page = Page::open(&agent, &format!("{path}?queue=dead&read=1"));
        assert_says(
            &page.html,
            &["Preview that move", "value=\"replay\"", "value=\"move\"", "value=\"purge\""],
        );
        for (action, target) in [("replay", ""), ("move", "parked"), ("purge", "")] {
            let preview = page.press("Preview", &[("action", action), ("target", target)]);
            assert_says(preview.text(), &["3 messages of dead", "Holding queue"]);
        }
    }
}

#[test]
fn a_mistake_is_shown_in_its_form_and_only_what_the_broker_can_do_is_offered() {
    let (agent, mut workload) = start(&route("nothing", "1s"));
    workload
        .run("topic name=forms.wrong\ntopic name=forms.right\nproduce topic=forms.wrong count=12");
    let page = Page::open(&agent, "/queue?queue=forms.wrong&contains=message+1");
    assert!(!page.html.contains("value=\"delete\"") && !page.html.contains("value=\"expire\""));
    let no_target = page.press("Preview", &[("action", "move"), ("scope", "all"), ("limit", "2")]);
    assert_eq!(no_target.status, 400);
    assert_says(&no_target.html, &["role=\"alert\"", "value=\"move\" selected"]);
    let corrected = no_target.press("Preview", &[("action", "move"), ("target", "forms.right")]);
    assert_eq!(corrected.selected(), ["1 PENDING", "10 PENDING"]);
    assert_eq!(Page::open(&agent, "/send?queue=forms.missing").status, 404);

    // A double click, and the same preview in a second tab.
    let (confirm, other_tab) = ([("confirm", "forms.wrong")], Page::open(&agent, &corrected.path));
    let together = Barrier::new(2);
    let click = |page: &Page| assert_eq!(page.press("Move 2 messages", &confirm).status, 200);
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| (together.wait(), click(&corrected)));
        }
    });
    click(&other_tab);
    until(|| Page::open(&agent, &corrected.path).text(), |text| text.contains("To do 0 Done 2"));
    assert_eq!(workload.run("offsets topic=forms.right")["partitions"][0]["high"], 2);
}
