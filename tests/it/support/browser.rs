//! Headless Chromium, driven over WebDriver.

use std::process::{Command, Stdio};

use base64::Engine;
use reqwest::Method;
use serde_json::{Value, json};

use super::{Process, free_port, scratch_folder, until};

/// Names a folder for pictures of the pages that the tests visit.
const PICTURES: &str = "BROKERSCOPE_SCREENSHOTS";
const DESKTOP: u32 = 1_280;
const PHONE: u32 = 390;

/// The tests put `<i>` and `<img>` in what they send.
const FAULTS: [(&str, &str); 5] = [
    ("markup from a message", "i, main img, body script"),
    ("no heading", "main:not(:has(h1))"),
    (
        "a field with no label",
        ":is(input, select, textarea):not(label *, [aria-label], [type=hidden])",
    ),
    ("a control with no words", ":is(a, button, .badge):empty"),
    ("something from elsewhere", ":is([src], link):not([src^='/'], [href^='/'])"),
];

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";

pub struct Browser {
    session: String,
    _driver: Process,
    _profile: tempfile::TempDir,
}

fn call(method: Method, url: &str, body: Value) -> Result<Value, String> {
    static CLIENT: std::sync::LazyLock<reqwest::blocking::Client> =
        std::sync::LazyLock::new(|| {
            reqwest::blocking::Client::builder()
                .no_proxy()
                .timeout(super::PATIENCE)
                .build()
                .unwrap()
        });
    let answer = CLIENT.request(method, url).json(&body).send().map_err(|it| it.to_string())?;
    let is_success = answer.status().is_success();
    let value = answer.json::<Value>().map_err(|it| it.to_string())?["value"].take();
    if is_success { Ok(value) } else { Err(value["message"].to_string()) }
}

impl Browser {
    pub fn start() -> Self {
        let (port, profile) = (free_port(), scratch_folder());
        let mut driver = Command::new("chromedriver");
        let driver = driver.arg(format!("--port={port}")).stdout(Stdio::null()).spawn();
        let driver = Process(driver.expect("run `testbed/setup browser`"));
        let base = format!("http://127.0.0.1:{port}");
        until(|| call(Method::GET, &format!("{base}/status"), json!({})), Result::is_ok).unwrap();
        let mut arguments = vec![
            format!("--user-data-dir={}", profile.path().display()),
            // Whatever a page or the browser itself wants from elsewhere fails before it is sent.
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
                .to_owned(),
        ];
        let flags = "--headless --disable-gpu --disable-dev-shm-usage --no-proxy-server --disable-component-update --hide-scrollbars";
        arguments.extend(flags.split(' ').map(str::to_owned));
        // Chromium refuses to start as root otherwise.
        let is_root = Command::new("id").arg("-u").output().unwrap().stdout == b"0\n";
        arguments.extend(is_root.then(|| "--no-sandbox".to_owned()));
        let wanted = json!({"goog:chromeOptions": {"args": arguments}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let session = call(
            Method::POST,
            &format!("{base}/session"),
            json!({"capabilities": {"alwaysMatch": wanted}}),
        );
        let session = format!("{base}/session/{}", session.unwrap()["sessionId"].as_str().unwrap());
        let browser = Self { session, _driver: driver, _profile: profile };
        browser.resize(DESKTOP, 800);
        browser
    }

    fn try_post(&self, path: &str, body: Value) -> Result<Value, String> {
        call(Method::POST, &format!("{}/{path}", self.session), body)
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        self.try_post(path, body).unwrap()
    }

    fn emulate(&self, what: &str, parameters: Value) {
        self.post(
            "goog/cdp/execute",
            json!({"cmd": format!("Emulation.{what}"), "params": parameters}),
        );
    }

    fn resize(&self, width: u32, height: u64) {
        let screen =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.emulate("setDeviceMetricsOverride", screen);
    }

    fn prefer(&self, scheme: &str) {
        self.emulate(
            "setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        );
    }

    #[track_caller]
    pub fn open(&self, url: &str) {
        self.post("url", json!({"url": url}));
    }

    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        self.post("execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    /// What is shown in the elements that match, with single spaces.
    pub fn text(&self, selector: &str) -> String {
        let script = "return [...document.querySelectorAll(arguments[0])].map(it => it.checkVisibility() ? it.innerText ?? it.textContent : '').join(' ')";
        let text = self.try_post("execute/sync", json!({"script": script, "args": [selector]}));
        text.unwrap_or_default()
            .as_str()
            .unwrap_or_default()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// Waits, without reloading, until all of `parts` are shown.
    #[track_caller]
    pub fn sees(&self, selector: &str, parts: &[&str]) {
        until(
            || (parts, self.text(selector)),
            |(_, text)| parts.iter().all(|part| text.contains(part)),
        );
    }

    /// Tries again if the page changes in between.
    #[track_caller]
    fn act_on(&self, locator: Value, action: &str, body: Value) {
        let attempt = || {
            let found = self.try_post("element", locator.clone())?;
            let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
            self.try_post(&format!("element/{id}/{action}"), body.clone())
        };
        until(attempt, Result::is_ok).unwrap();
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.act_on(json!({"using": "css selector", "value": selector}), "click", json!({}));
    }

    /// Clicks the link or the button that has these words, none of which is a double quote.
    #[track_caller]
    pub fn press(&self, words: &str) {
        let path = format!("(//a | //button)[normalize-space() = \"{words}\"]");
        self.act_on(json!({"using": "xpath", "value": path}), "click", json!({}));
    }

    #[track_caller]
    pub fn fill(&self, selector: &str, text: &str) {
        let locator = json!({"using": "css selector", "value": selector});
        self.act_on(locator.clone(), "clear", json!({}));
        self.act_on(locator, "value", json!({"text": text}));
    }

    /// `reload` or `back`, as the browser's own buttons.
    pub fn navigate(&self, how: &str) {
        self.post(if how == "reload" { "refresh" } else { how }, json!({}));
    }

    /// Runs `steps` in a second tab that starts at this page, and comes back.
    pub fn in_other_tab(&self, steps: impl FnOnce()) {
        let own = call(Method::GET, &format!("{}/window", self.session), json!({})).unwrap();
        let here = self.evaluate("location.href");
        let other = self.post("window/new", json!({"type": "tab"}))["handle"].take();
        self.post("window", json!({"handle": other}));
        self.open(here.as_str().unwrap());
        steps();
        self.post("window", json!({"handle": own}));
    }

    #[track_caller]
    pub fn double_click(&self, selector: &str) {
        let element = self.post("element", json!({"using": "css selector", "value": selector}));
        self.evaluate(&format!("document.querySelector({selector:?}).scrollIntoView()"));
        let strokes = ["pointerDown", "pointerUp", "pointerDown", "pointerUp"]
            .map(|kind| json!({"type": kind, "button": 0}));
        let moves =
            [&[json!({"type": "pointerMove", "origin": element, "x": 0, "y": 0})][..], &strokes]
                .concat();
        self.post(
            "actions",
            json!({"actions": [{"type": "pointer", "id": "mouse", "actions": moves}]}),
        );
    }

    /// Goes to whatever has the focus.
    pub fn type_keys(&self, keys: &str) {
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        let keyboard = json!({"type": "key", "id": "keyboard", "actions": Vec::from_iter(strokes)});
        self.post("actions", json!({"actions": [keyboard]}));
    }

    /// Holds the page to what every page must do. `name` is that of its pictures.
    #[track_caller]
    pub fn review(&self, name: &str) {
        for (fault, selector) in FAULTS {
            let found = self.evaluate(&format!("document.querySelector({selector:?})?.outerHTML"));
            assert!(found.is_null(), "{name} has {fault}: {found}");
        }
        let log = self.post("se/log", json!({"type": "browser"}));
        let is_refusal = |entry: &&Value| entry["source"] == "network";
        let errors: Vec<_> = log.as_array().unwrap().iter().filter(|it| !is_refusal(it)).collect();
        assert!(errors.is_empty(), "{name}: {errors:?}");
        self.resize(PHONE, 800);
        self.photograph(&format!("{name}-phone"), PHONE, "dark");
        assert_eq!(
            self.evaluate("document.documentElement.scrollWidth"),
            PHONE,
            "{name} is wider than a phone"
        );
        self.resize(DESKTOP, 800);
        self.photograph(name, DESKTOP, "light");
    }

    fn photograph(&self, name: &str, width: u32, scheme: &str) {
        let Ok(folder) = std::env::var(PICTURES) else { return };
        self.prefer(scheme);
        self.resize(
            width,
            self.evaluate("document.documentElement.scrollHeight").as_u64().unwrap(),
        );
        let picture =
            call(Method::GET, &format!("{}/screenshot", self.session), json!({})).unwrap();
        let bytes = base64::prelude::BASE64_STANDARD.decode(picture.as_str().unwrap()).unwrap();
        std::fs::write(format!("{folder}/{name}.png"), bytes).unwrap();
        self.resize(width, 800);
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the page:\n{:.3000}", self.text("body"));
        }
        let _ = call(Method::DELETE, &self.session, json!({}));
    }
}
