use std::fmt;

use serde::Serialize;

/// One mistake in a file, with its place.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Problem {
    pub line: usize,
    pub column: usize,
    pub message: String,
    /// The line's text, with passwords hidden.
    #[serde(skip)]
    pub(crate) excerpt: String,
}

/// Every mistake found in a file. Never empty.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Problems(pub Vec<Problem>);

impl Problems {
    /// Shows each problem as a compiler would, with `file` as the name of the text.
    pub fn render(&self, file: &str) -> String {
        let show = |Problem { line, column, message, excerpt }: &Problem| {
            let excerpt = if excerpt.is_empty() { String::new() } else { format!("\n{line:>5} | {excerpt}") };
            format!("{file}:{line}:{column}: {message}{excerpt}")
        };
        self.0.iter().map(show).collect::<Vec<_>>().join("\n")
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.render("job"))
    }
}

impl std::error::Error for Problems {}

/// The candidate that `word` is most likely a misspelling of, if any is close.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    candidates
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&word, &candidate.to_lowercase()), candidate))
        .filter(|(likeness, _)| *likeness > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}
