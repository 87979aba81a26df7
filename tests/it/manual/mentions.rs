//! Commands, flags and `make` targets that a page names, whether or not they can be run.

use std::collections::{BTreeMap, BTreeSet};

use super::pages::{self, Page, lines_of, root, words_of};
use super::{assert_faultless, check};
use crate::support::agent::brokerscope;

#[derive(Clone)]
struct Usage {
    flags: BTreeSet<String>,
    commands: BTreeMap<String, Usage>,
}

impl Usage {
    fn of(path: &[&str]) -> Self {
        let output = brokerscope().args(path).arg("--help").output().unwrap();
        let help = String::from_utf8(output.stdout).unwrap();
        let mut commands = BTreeMap::new();
        let listing = help.lines().skip_while(|line| *line != "Commands:").skip(1);
        for line in listing.take_while(|line| !line.is_empty() && !line.starts_with("  help ")) {
            let name = line.split_whitespace().next().unwrap();
            let aliases = line.split_once("[alias").map_or("", |(_, rest)| rest);
            let usage = Self::of(&[path, &[name]].concat());
            for name in aliases.split([' ', ',', ']']).skip(1).chain([name]) {
                commands.insert(name.to_owned(), usage.clone());
            }
        }
        let options = help.lines().map(str::trim_start).filter(|line| line.starts_with('-'));
        let flags = options.flat_map(|line| flags_in(line.split("  ").next().unwrap()));
        Self { flags: flags.map(str::to_owned).collect(), commands }
    }

    fn has_anywhere(&self, flag: &str) -> bool {
        self.flags.contains(flag) || self.commands.values().any(|it| it.has_anywhere(flag))
    }

    /// A word may list alternatives, as in `replay\|purge`. One in capitals stands for a value.
    fn accepts(&self, words: &[&str]) -> bool {
        match words {
            [word, rest @ ..] if !self.commands.is_empty() && is_command(word) => word
                .split("\\|")
                .all(|name| self.commands.get(name).is_some_and(|it| it.accepts(rest))),
            _ => {
                let own = words.iter().take_while(|word| !["|", "&&", ">"].contains(word));
                own.filter(|word| !word.starts_with(['"', '\'']))
                    .flat_map(|word| flags_in(word))
                    .all(|flag| self.has_anywhere(flag))
            }
        }
    }
}

fn is_command(word: &str) -> bool {
    word.starts_with(|it: char| it.is_ascii_lowercase())
}

fn flags_in(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|it: char| !it.is_ascii_alphanumeric() && it != '-');
    words.filter(|it| it.starts_with('-') && it.ends_with(|it: char| it.is_ascii_alphanumeric()))
}

/// Spans, the lines of shell blocks, and what is typed at the prompt of a `console` block.
fn mentions(page: &Page) -> Vec<String> {
    let typed = page.blocks("console").flat_map(str::lines).filter_map(|it| it.strip_prefix("$ "));
    let spans = page.spans().chain(typed).map(str::to_owned);
    spans.chain(page.blocks("sh").flat_map(lines_of)).collect()
}

#[test]
fn every_command_and_flag_that_is_named_exists() {
    let (usage, mut outcomes) = (Usage::of(&[]), Vec::new());
    for page in pages::all() {
        let mentions = mentions(&page);
        let is_another_programs = |flag: &str| {
            let others = mentions.iter().filter(|it| !it.starts_with('-'));
            others.flat_map(|it| flags_in(it)).any(|it| it == flag)
        };
        for mention in &mentions {
            let is_known = match &words_of(mention)[..] {
                ["brokerscope", rest @ ..] => usage.accepts(rest),
                words @ [first, _, ..] if usage.commands.contains_key(*first) => {
                    usage.accepts(words)
                }
                [first, ..] if first.starts_with("--") => {
                    flags_in(mention).all(|it| usage.has_anywhere(it) || is_another_programs(it))
                }
                _ => continue,
            };
            let fault = || format!("{}: no such command or flag: {mention}", page.name);
            outcomes.push(check(is_known, fault));
        }
    }
    assert_faultless(outcomes);
}

#[test]
fn every_make_target_that_is_named_exists() {
    let makefile = std::fs::read_to_string(root().join("Makefile")).unwrap();
    let mut outcomes = Vec::new();
    for page in pages::all() {
        for mention in mentions(&page) {
            let ["make", targets @ ..] = &words_of(&mention)[..] else { continue };
            for target in targets.iter().filter(|word| is_command(word)) {
                let fault = || format!("{}: the Makefile has no target {target}", page.name);
                outcomes.push(check(makefile.contains(&format!("\n{target}:")), fault));
            }
        }
    }
    assert_faultless(outcomes);
}
