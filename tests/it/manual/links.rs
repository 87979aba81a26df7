//! Links between the pages, and into the repository.

use super::pages::{self, Page};
use super::{assert_faultless, check};

/// As GitHub makes them from headings.
fn anchors(page: &Page) -> Vec<String> {
    let anchor = |heading: &str| {
        let mut text = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        text.retain(|it| it.is_alphanumeric() || it == '-' || it == '_');
        text
    };
    page.prose.lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

fn targets(page: &Page) -> Vec<&str> {
    let between = |(open, close): (&'static str, char)| {
        page.prose.split(open).skip(1).map(move |rest| rest.split(close).next().unwrap())
    };
    let all = [("](", ')'), ("src=\"", '"'), ("srcset=\"", '"')].into_iter().flat_map(between);
    all.filter(|target| !target.contains("://")).collect()
}

fn resolves(page: &Page, target: &str) -> bool {
    match target.split_once('#') {
        None => page.follow(target).exists(),
        Some(("", anchor)) => anchors(page).contains(&anchor.to_owned()),
        Some((file, anchor)) => {
            let path = page.follow(file);
            path.is_file() && anchors(&Page::read(&path)).contains(&anchor.to_owned())
        }
    }
}

#[test]
fn every_relative_link_leads_to_a_file_and_a_heading() {
    let mut outcomes = Vec::new();
    for page in pages::all() {
        for target in targets(&page) {
            let fault = || format!("{}: {target} leads nowhere", page.name);
            outcomes.push(check(resolves(&page, target), fault));
        }
    }
    assert_faultless(outcomes);
}
