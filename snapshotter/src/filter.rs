//! containerd's filter syntax, such as `labels."a.b"==c,kind==committed`.

use regex::Regex;

use super::api::Info;
use super::{Error, Result};

/// A snapshot passes if all the terms of any one filter hold.
pub struct Filters(Vec<Vec<Term>>);

struct Term {
    /// This is `name`, for example, or `labels.a.b`.
    field: String,
    test: Test,
}

enum Test {
    Present,
    Equal(String),
    Unequal(String),
    Matches(Regex),
}

/// Takes text off `rest` until one of `ends` that is not in quotes.
fn take(rest: &mut &str, ends: &[char]) -> Option<String> {
    let mut word = String::new();
    while let Some(next) = rest.chars().next().filter(|next| !ends.contains(next)) {
        let mut length = next.len_utf8();
        if next == '"' {
            let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
            word += &strings.next()?.ok()?;
            length = strings.byte_offset();
        } else if !next.is_whitespace() {
            word.push(next);
        }
        *rest = &rest[length..];
    }
    Some(word)
}

fn parse(mut rest: &str) -> Option<Vec<Term>> {
    let mut terms = Vec::new();
    while !rest.is_empty() {
        let field = take(&mut rest, &['=', '!', '~', ',']).filter(|field| !field.is_empty())?;
        let mut test = Test::Present;
        if !rest.is_empty() && !rest.starts_with(',') {
            let operator;
            (operator, rest) = rest.split_at_checked(2)?;
            let value = take(&mut rest, &[','])?;
            test = match operator {
                "==" => Test::Equal(value),
                "!=" => Test::Unequal(value),
                "~=" => Test::Matches(Regex::new(&value).ok()?),
                _ => return None,
            };
        }
        terms.push(Term { field, test });
        rest = rest.strip_prefix(',').unwrap_or(rest);
    }
    Some(terms)
}

impl Filters {
    /// Fails on the first text that is no filter.
    pub fn parse(texts: &[String]) -> Result<Self> {
        let filter = |text: &String| {
            parse(text).ok_or_else(|| Error::Invalid(format!("{text:?} is no filter")))
        };
        texts.iter().map(filter).collect::<Result<_>>().map(Self)
    }

    /// Whether the snapshot passes. With no filter, all do.
    pub fn accept(&self, info: &Info) -> bool {
        self.0.is_empty() || self.0.iter().any(|terms| terms.iter().all(|term| term.holds(info)))
    }
}

impl Term {
    fn holds(&self, info: &Info) -> bool {
        let value = match &*self.field {
            "name" => Some(info.name.clone()),
            "parent" => Some(info.parent.clone()),
            "kind" => Some(format!("{:?}", info.kind()).to_lowercase()),
            other => other.strip_prefix("labels.").and_then(|key| info.labels.get(key).cloned()),
        };
        let text = value.as_deref().unwrap_or_default();
        match &self.test {
            Test::Present => value.is_some(),
            Test::Equal(wanted) => value.is_some() && text == wanted,
            Test::Unequal(unwanted) => text != unwanted,
            Test::Matches(pattern) => pattern.is_match(text),
        }
    }
}
