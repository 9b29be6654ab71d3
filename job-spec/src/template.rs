use std::borrow::Cow;
use std::fmt;
use std::sync::LazyLock;

use regex_lite::{Captures, Regex};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Text that may hold secret references: `${env:NAME}`, `${file:PATH}` or `${gcp-secret:NAME}`.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(inline, description = "")]
pub struct Template(String);

/// One part of a [`Template`].
#[derive(Debug, PartialEq, Eq)]
pub enum Piece<'a> {
    Literal(&'a str),
    Env(&'a str),
    File(&'a str),
    /// A secret of Google's Secret Manager.
    GcpSecret(&'a str),
}

impl Template {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    /// Splits the text at its references. An error never repeats the text, which may be a password.
    pub fn pieces(&self) -> Result<Vec<Piece<'_>>, String> {
        let mut pieces = Vec::new();
        let mut rest = self.0.as_str();
        while let Some((literal, opened)) = rest.split_once("${") {
            let (reference, after) = opened.split_once('}').ok_or("a `${` is never closed")?;
            pieces.push(Piece::Literal(literal));
            pieces.push(match reference.split_once(':') {
                Some(("env", name)) if !name.is_empty() => Piece::Env(name),
                Some(("file", path)) if !path.is_empty() => Piece::File(path),
                Some(("gcp-secret", name)) if GCP_SECRET.is_match(name) => Piece::GcpSecret(name),
                Some(("gcp-secret", _)) => {
                    return Err(
                        "a secret's name is NAME or projects/PROJECT/secrets/NAME, and may end in /versions/N".into()
                    );
                }
                _ => {
                    return Err(
                        "a reference must be `${env:NAME}`, `${file:PATH}`, `${gcp-secret:NAME}` or `${var:NAME}`"
                            .into(),
                    );
                }
            });
            rest = after;
        }
        pieces.push(Piece::Literal(rest));
        Ok(pieces)
    }

    /// The text with its references unresolved. It may hold a literal password.
    pub fn as_written(&self) -> &str {
        &self.0
    }

    /// The text, if it holds no reference.
    pub(crate) fn literal(&self) -> Option<&str> {
        (!self.0.contains("${")).then_some(&self.0)
    }

    pub(crate) fn join(&self, path: &str) -> Self {
        Self(format!("{}/{path}", self.0.trim_end_matches('/')))
    }
}

impl fmt::Debug for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Template(..)")
    }
}

static GCP_SECRET: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(projects/\w[\w.:-]*/(locations/[a-z0-9-]+/)?secrets/)?[\w-]+(/versions/[\w-]+)?$")
        .expect("the pattern is valid")
});

/// A password in a URL, in a URL's query or libpq's `key=value` form, or in a JSON member.
static PASSWORD: LazyLock<Regex> = LazyLock::new(|| {
    let places = [
        r#"([?&]password=)((?:[^&"\\\n]|\\.)*)()"#,
        r#"(://(?:\$\{[^}"]*\}|[^:/\s"{])*:)((?:[^"?\\]|\\.)*|(?:[^"\\]|\\.)*?)(@)"#,
        r#"(password\s*=\s*)('[^']*'|[^&\s"]*)()"#,
        r#"("(?:pas[a-z_]*|credentials|private_key)"\s*:\s*")((?:[^"\\]|\\.)*)()"#,
    ];
    Regex::new(&format!("(?i){}", places.join("|"))).expect("the pattern is valid")
});

/// Puts `substitute` in place of each literal password in `text`. References stay.
pub fn replace_password<'a>(text: &'a str, substitute: &str) -> Cow<'a, str> {
    PASSWORD.replace_all(text, |found: &Captures| {
        let parts: Vec<&str> = found.iter().skip(1).flatten().map(|part| part.as_str()).collect();
        let is_reference = parts[1].starts_with("${") && parts[1].find('}') == Some(parts[1].len() - 1);
        format!("{}{}{}", parts[0], if is_reference { parts[1] } else { substitute }, parts[2])
    })
}

/// Hides literal passwords in text that a user wrote and that is about to be shown.
pub fn redact(text: &str) -> Cow<'_, str> {
    replace_password(text, "***")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redacts_passwords_wherever_they_are_written() {
        for (text, shown) in [
            ("postgres://ann:s3@cr/et@db/shop", "postgres://ann:***@db/shop"),
            (r#"postgres://ann:a\"b@db/shop"#, "postgres://ann:***@db/shop"),
            ("postgres://db/shop?password=two words", "postgres://db/shop?password=***"),
            ("postgres://ann:wh?at@db/shop", "postgres://ann:***@db/shop"),
            ("postgres://db/shop?password=s3cret&user=ann", "postgres://db/shop?password=***&user=ann"),
            ("host=db password='two words' user=ann", "host=db password=*** user=ann"),
            (r#"{"pasword": "s3\"cret", "a": 1}"#, r#"{"pasword": "***", "a": 1}"#),
            ("postgres://ann:${env:PW}@db:5432/shop", "postgres://ann:${env:PW}@db:5432/shop"),
            ("postgres://ann@db:5432/shop", "postgres://ann@db:5432/shop"),
            ("postgres://${env:U}:${env:PW}@db/shop", "postgres://${env:U}:${env:PW}@db/shop"),
            ("postgres://${env:U}:s3cret@db/shop", "postgres://${env:U}:***@db/shop"),
            ("postgres://${env:U}@db/shop", "postgres://${env:U}@db/shop"),
        ] {
            assert_eq!(redact(text), shown);
        }
    }
}
