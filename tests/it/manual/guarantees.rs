//! The tests that `guarantees.md` cites.

use super::pages::{Page, root};
use super::{assert_faultless, check};

fn has_test(source: &str, name: &str) -> bool {
    let Some((before, _)) = source.split_once(&format!("fn {name}(")) else { return false };
    let attributes = before.lines().rev().skip_while(|line| matches!(line.trim(), "" | "async"));
    let is_marked = attributes
        .take_while(|line| line.trim_start().starts_with("#["))
        .any(|line| line.contains("test]") || line.contains("::test("));
    // A test for each broker or version is declared by a macro that lists it.
    let is_listed =
        [format!(" {name},\n"), format!("!({name});")].iter().any(|it| before.contains(it));
    is_marked || (before.contains("on_each_") && is_listed)
}

#[test]
fn every_guarantee_cites_tests_that_exist() {
    let page = Page::read(&root().join("docs/guarantees.md"));
    let mut outcomes = Vec::new();
    let is_guarantee = |line: &&str| line.starts_with("| ") && !line.starts_with("| Guarantee |");
    for row in page.prose.lines().filter(is_guarantee) {
        let cell = row.trim_end_matches('|').rsplit('|').next().unwrap();
        outcomes.push(check(cell.contains("[`"), || format!("no test is cited in {row}")));
        for link in cell.split("[`").skip(1) {
            let (name, rest) = link.split_once("`](").unwrap();
            let file = rest.split(')').next().unwrap();
            // A folder's `mod.rs` may hold the macro that lists a test of another of its files.
            let files = [page.follow(file).with_file_name("mod.rs"), page.follow(file)];
            let source = files.map(|it| std::fs::read_to_string(it).unwrap_or_default()).concat();
            outcomes.push(check(has_test(&source, name), || format!("{file} has no test {name}")));
        }
    }
    assert_faultless(outcomes);
}
