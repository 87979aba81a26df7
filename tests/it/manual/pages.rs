//! As much Markdown as the manual uses.

use std::path::{Path, PathBuf};

const LANGUAGES: [&str; 12] = [
    "sh", "sql", "toml", "console", "text", "json", "xml", "yaml", "rust", "promql", "traceql",
    "ini",
];

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub fn all() -> Vec<Page> {
    let mut paths: Vec<PathBuf> = std::fs::read_dir(root().join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|it| it == "md"))
        .collect();
    paths.sort();
    paths.insert(0, root().join("README.md"));
    paths.iter().map(|path| Page::read(path)).collect()
}

pub struct Page {
    /// From the root, as in `docs/tap.md`.
    pub name: String,
    /// All that is outside the fenced blocks.
    pub prose: String,
    blocks: Vec<(String, String)>,
}

impl Page {
    pub fn read(path: &Path) -> Self {
        let name = path.strip_prefix(root()).unwrap().display().to_string();
        let (mut prose, mut blocks, mut open) = (String::new(), Vec::new(), None);
        for line in std::fs::read_to_string(path).unwrap().lines() {
            match (line.trim_start().strip_prefix("```"), &mut open) {
                (Some(_), Some(_)) => blocks.extend(open.take()),
                (Some(language), None) => {
                    // A block marked `bash` or not at all would escape its test.
                    assert!(LANGUAGES.contains(&language), "{name}: mark {line} as {LANGUAGES:?}");
                    open = Some((language.to_owned(), String::new()));
                }
                (None, Some((_, block))) => block.extend([line, "\n"]),
                (None, None) => prose.extend([line, "\n"]),
            }
        }
        assert!(open.is_none(), "{name}: a block is not closed");
        Self { name, prose, blocks }
    }

    pub fn blocks(&self, language: &str) -> impl Iterator<Item = &str> {
        self.blocks.iter().filter(move |it| it.0 == language).map(|it| it.1.as_str())
    }

    /// What stands between backticks.
    pub fn spans(&self) -> impl Iterator<Item = &str> {
        self.prose.split('`').skip(1).step_by(2)
    }

    /// Where a relative link on this page leads.
    pub fn follow(&self, target: &str) -> PathBuf {
        root().join(&self.name).with_file_name(target)
    }
}

/// The commands of a shell block, each on one line, with their comments.
pub fn lines_of(block: &str) -> Vec<String> {
    let joined = block.replace("\\\n", " ").replace("|\n", "| ");
    let lines = joined.lines().map(str::trim).filter(|it| !it.is_empty() && !it.starts_with('#'));
    lines.map(str::to_owned).collect()
}

/// A command up to its comment.
pub fn uncommented(line: &str) -> &str {
    line.split(" # ").next().unwrap().trim_end()
}

/// A command's words from its program on, past the variables that are set for it.
pub fn words_of(line: &str) -> Vec<&str> {
    let mut is_quoted = false;
    let ends_word = |it: char| {
        is_quoted ^= it == '"' || it == '\'';
        it.is_whitespace() && !is_quoted
    };
    let sets_variable = |word: &&str| {
        let is_name = |name: &str| name.chars().all(|it| it.is_ascii_uppercase() || it == '_');
        word.split_once('=').is_some_and(|(name, _)| is_name(name))
    };
    let words = uncommented(line).split(ends_word).filter(|word| !word.is_empty());
    words.skip_while(sets_variable).collect()
}
