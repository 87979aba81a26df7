//! The table of views in `database.md`, against `schema.sql`.

use rusqlite::Connection;

use super::pages::{Page, root};
use super::{assert_faultless, check};

fn names(database: &Connection, query: &str) -> Vec<String> {
    let mut statement = database.prepare(query).unwrap();
    statement.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}

#[test]
fn every_view_has_the_columns_that_are_listed() {
    let page = Page::read(&root().join("docs/database.md"));
    let database = Connection::open_in_memory().unwrap();
    database.execute_batch(&std::fs::read_to_string(root().join("schema.sql")).unwrap()).unwrap();

    let mut outcomes = Vec::new();
    for view in names(&database, "SELECT name FROM sqlite_schema WHERE type = 'view'") {
        let row = page.prose.lines().find(|line| line.starts_with(&format!("| `{view}` |")));
        let cell = row.and_then(|row| row.split('|').nth(3)).unwrap_or_default();
        let listed: Vec<&str> = cell.split('`').skip(1).step_by(2).collect();
        let mut columns =
            names(&database, &format!("SELECT name FROM pragma_table_info('{view}')"));
        // The totals come last, and are described below the table.
        if cell.contains("the totals") {
            columns.truncate(columns.iter().position(|name| name == "flows").unwrap());
        }
        let fault = || format!("{}: {view} has {columns:?}, not {listed:?}", page.name);
        outcomes.push(check(listed == columns, fault));
    }
    assert_faultless(outcomes);
}
