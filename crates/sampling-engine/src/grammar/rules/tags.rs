//! Reading structural tags, which describe free text with tagged parts.
//!
//! xgrammar's form is a tree of *formats*, each a JSON object with a `type`. vLLM's form, a list of
//! `structures` with `triggers`, is first rewritten as one such format. This format asks for "yes" between two markers:
//!
//! ```json
//! {"type": "tag", "begin": "<a>", "content": {"type": "const_string", "value": "yes"}, "end": "</a>"}
//! ```

use std::cmp::Reverse;
use std::fmt::Display;

use serde_json::{Value, json};

use super::{Node, NodeId, Rules, Times, gbnf};
use crate::grammar::index::SpecialToken;

/// Translates a structural tag to llguidance's Lark. Wherever a fixed text of the tag holds the text
/// of one of the `special` tokens, the grammar requires that token.
pub(in super::super) fn to_lark(json: &str, special: &[SpecialToken]) -> Result<String, String> {
    let tag: Value = serde_json::from_str(json).map_err(|error| error.to_string())?;
    let format = match tag.get("structures").and_then(Value::as_array) {
        Some(structures) => format_of_structures(structures, &tag["triggers"]),
        None => tag.get("format").ok_or("it has neither structures nor a format")?.clone(),
    };
    let mut reader = TagReader { rules: Rules::default(), special };
    let root = reader.format(&Located { value: &format, path: "format".into() }, &[])?;
    reader.rules.into_lark(root)
}

/// Rewrites vLLM's form of a structural tag as xgrammar's.
fn format_of_structures(structures: &[Value], triggers: &Value) -> Value {
    let tag_of = |structure: &Value| {
        let content = json!({"type": "json_schema", "json_schema": structure["schema"]});
        json!({"begin": structure["begin"], "content": content, "end": structure["end"]})
    };
    let tags: Vec<Value> = structures.iter().map(tag_of).collect();
    json!({"type": "triggered_tags", "tags": tags, "triggers": triggers})
}

/// A JSON value, with its path in the document so that an error can name it.
struct Located<'a> {
    value: &'a Value,
    /// The path has a form such as `format.tags[0].begin`.
    path: String,
}

impl<'a> Located<'a> {
    /// Returns the member `key` of this object. A missing member is `null`.
    fn at(&self, key: &str) -> Self {
        Self { value: &self.value[key], path: format!("{}.{key}", self.path) }
    }

    /// Returns the message for a fault in this value.
    fn fault(&self, cause: impl Display) -> String {
        format!("{}: {cause}", self.path)
    }

    fn text(&self) -> Result<&'a str, String> {
        self.value.as_str().ok_or_else(|| self.fault("expected a text"))
    }

    /// Reads a boolean, which is false if it is missing.
    fn flag(&self) -> Result<bool, String> {
        match self.value {
            Value::Bool(flag) => Ok(*flag),
            Value::Null => Ok(false),
            _ => Err(self.fault("expected true or false")),
        }
    }

    /// Reads a list that is not empty.
    fn items(&self) -> Result<Vec<Self>, String> {
        let Some(items) = self.value.as_array().filter(|items| !items.is_empty()) else {
            return Err(self.fault("expected a list of at least one"));
        };
        let locate = |(index, value)| Self { value, path: format!("{}[{index}]", self.path) };
        Ok(items.iter().enumerate().map(locate).collect())
    }

    /// Reads one text or a list of texts. A missing value is an empty list.
    fn texts(&self) -> Result<Vec<&'a str>, String> {
        match self.value {
            Value::String(text) => Ok(vec![text]),
            Value::Null => Ok(Vec::new()),
            Value::Array(items) if items.is_empty() => Ok(Vec::new()),
            _ => self.items()?.iter().map(Self::text).collect(),
        }
    }

    /// Reads the `min` and `max` of a `repeat` format. A `max` of -1 means no upper limit.
    fn times(&self) -> Result<Times, String> {
        let count = |key: &str| u32::try_from(self.value[key].as_u64()?).ok();
        if let Some(fewest) = count("min") {
            if self.value["max"] == -1 {
                return Ok(Times { fewest, most: None });
            }
            if let Some(most) = count("max")
                && most >= fewest
            {
                return Ok(Times { fewest, most: Some(most) });
            }
        }
        Err(self.fault("expected a min of at least 0, and a max of at least that or -1"))
    }
}

/// Turns formats into nodes.
///
/// Wherever a method takes `ends`, they are the texts that can close the tag around the format, and
/// free text in the format must not hold them. Outside any tag there are none.
struct TagReader<'a> {
    rules: Rules,
    special: &'a [SpecialToken],
}

impl<'a> TagReader<'a> {
    /// Reads a format of any type. Its free text may not hold `ends`, which close the tag around it.
    fn format(&mut self, format: &Located<'_>, ends: &[&str]) -> Result<NodeId, String> {
        match format.at("type").text()? {
            "optional" => self.repeated(format, Times::OPTIONAL, ends),
            "star" => self.repeated(format, Times::ZERO_OR_MORE, ends),
            "plus" => self.repeated(format, Times::ONE_OR_MORE, ends),
            "repeat" => self.repeated(format, format.times()?, ends),
            "const_string" => Ok(self.fixed_text(format.at("value").text()?)),
            "json_schema" => self.json_schema(format),
            "regex" => {
                let pattern = format.at("pattern").text()?;
                self.rules.pattern(pattern).map_err(|cause| format.fault(cause))
            }
            "grammar" => {
                let grammar = format.at("grammar").text()?;
                gbnf::read(grammar, &mut self.rules).map_err(|cause| format.fault(cause))
            }
            "any_text" => {
                let excluded = [&format.at("excludes").texts()?, ends].concat();
                let text = self.free_text(&excluded);
                Ok(self.not_starting_with(text, &format.at("excludes_at_start").texts()?))
            }
            "sequence" => {
                let elements = self.elements(format, ends)?;
                Ok(self.rules.sequence(elements))
            }
            "or" => {
                let elements = self.elements(format, ends)?;
                Ok(self.rules.choice(elements))
            }
            "tag" => self.tag(format, 0),
            "triggered_tags" => self.triggered_tags(format, ends),
            "tags_with_separator" => self.tags_with_separator(format),
            other => Err(format.fault(format!("the type {other} is not supported"))),
        }
    }

    /// Reads a format that repeats its `content`.
    fn repeated(
        &mut self,
        format: &Located<'_>,
        times: Times,
        ends: &[&str],
    ) -> Result<NodeId, String> {
        let content = self.format(&format.at("content"), ends)?;
        Ok(self.rules.repeat(content, times))
    }

    /// Reads the `elements` of a `sequence` or an `or`.
    fn elements(&mut self, format: &Located<'_>, ends: &[&str]) -> Result<Vec<NodeId>, String> {
        let elements = format.at("elements").items()?;
        elements.iter().map(|element| self.format(element, ends)).collect()
    }

    fn json_schema(&mut self, format: &Located<'_>) -> Result<NodeId, String> {
        let style = format.at("style");
        if !style.value.is_null() && style.value != "json" {
            return Err(style.fault("only json is supported"));
        }
        let schema = format.at("json_schema");
        let lark = match schema.value {
            Value::Bool(true) => "%json {}".into(),
            Value::Object(_) => format!("%json {}", schema.value),
            _ => return Err(schema.fault("expected a JSON Schema")),
        };
        Ok(self.rules.add(Node::Json(lark)))
    }

    /// Reads a tag: its `begin`, its `content` and one of its `end`s. The node leaves out the first
    /// `skipped` bytes of `begin`, which the caller matches in some other way.
    fn tag(&mut self, tag: &Located<'_>, skipped: usize) -> Result<NodeId, String> {
        let ends = tag.at("end").texts()?;
        if ends.is_empty() {
            return Err(tag.at("end").fault("expected a text, or a list of texts"));
        }
        let begin = self.fixed_text(&tag.at("begin").text()?[skipped..]);
        let content = self.format(&tag.at("content"), &ends)?;
        let end_nodes = ends.iter().map(|end| self.fixed_text(end)).collect();
        let end = self.rules.choice(end_nodes);
        Ok(self.rules.sequence([begin, content, end]))
    }

    /// Reads a list of tags that has a `separator` between them and no free text.
    fn tags_with_separator(&mut self, format: &Located<'_>) -> Result<NodeId, String> {
        let mut tags = Vec::new();
        for tag in format.at("tags").items()? {
            tags.push(self.tag(&tag, 0)?);
        }
        let any_tag = self.rules.choice(tags);
        let separator = self.fixed_text(format.at("separator").text()?);

        let mut list = any_tag;
        if !format.at("stop_after_first").flag()? {
            let next = self.rules.sequence([separator, any_tag]);
            let more = self.rules.repeat(next, Times::ZERO_OR_MORE);
            list = self.rules.sequence([any_tag, more]);
        }
        if !format.at("at_least_one").flag()? {
            list = self.rules.repeat(list, Times::OPTIONAL);
        }
        Ok(list)
    }

    /// Reads free text in which each trigger must go on as one of the tags that start with it.
    ///
    /// A greedy lexer would carry free text on into the first characters of a trigger. So the text
    /// and the trigger that ends it are made one terminal, and the rest of the tag follows that.
    fn triggered_tags(&mut self, format: &Located<'_>, ends: &[&str]) -> Result<NodeId, String> {
        let triggers = format.at("triggers").items()?;
        let triggers: Vec<&str> = triggers.iter().map(Located::text).collect::<Result<_, _>>()?;
        let excluded = [&triggers, &format.at("excludes").texts()?, ends].concat();

        // Each tag is needed in two forms: with no text before it, and after free text.
        let mut tags_at_once = Vec::new();
        let mut tags_after_text = Vec::new();
        for tag in format.at("tags").items()? {
            let begin = tag.at("begin").text()?;
            let Some(trigger) = only_trigger_of(begin, &triggers) else {
                return Err(tag.fault("its begin must start with exactly one of the triggers"));
            };
            // A special token is never cut in two, and free text ends before it anyway.
            let starts_with_special = matches!(self.first_special(begin), Some((0, _)));
            let skipped = if starts_with_special { 0 } else { trigger.len() };
            let text = if starts_with_special {
                self.free_text(&excluded)
            } else {
                self.text_through(trigger, &excluded)
            };
            let skipped_text = self.rules.text(&begin[..skipped]);
            let rest = self.tag(&tag, skipped)?;
            tags_at_once.push(self.rules.sequence([skipped_text, rest]));
            tags_after_text.push(self.rules.sequence([text, rest]));
        }
        let tag_at_once = self.rules.choice(tags_at_once);
        let tag_after_text = self.rules.choice(tags_after_text);
        let last_text = self.free_text(&excluded);
        let more_tags = self.rules.repeat(tag_after_text, Times::ZERO_OR_MORE);

        let at_least_one = format.at("at_least_one").flag()?;
        let stop_after_first = format.at("stop_after_first").flag()?;
        Ok(match (at_least_one, stop_after_first) {
            (true, true) => tag_at_once,
            (true, false) => self.rules.sequence([tag_at_once, more_tags, last_text]),
            (false, true) => self.rules.choice(vec![tag_after_text, last_text]),
            (false, false) => self.rules.sequence([more_tags, last_text]),
        })
    }

    /// Returns the first special token in `text`, after its offset there. Of several that start at
    /// the same offset, it returns the longest.
    fn first_special(&self, text: &str) -> Option<(usize, &'a SpecialToken)> {
        let found = self.special.iter().filter_map(|token| Some((text.find(&token.text)?, token)));
        found.min_by_key(|&(offset, token)| (offset, Reverse(token.text.len())))
    }

    /// Returns a node that matches exactly `text`, with each special token in it as that token.
    fn fixed_text(&mut self, mut text: &str) -> NodeId {
        let mut parts = Vec::new();
        while let Some((offset, token)) = self.first_special(text) {
            if offset > 0 {
                parts.push(self.rules.text(&text[..offset]));
            }
            parts.push(self.rules.add(Node::Token(format!("<[{}]>", token.id))));
            text = &text[offset + token.text.len()..];
        }
        if !text.is_empty() {
            parts.push(self.rules.text(text));
        }
        self.rules.sequence(parts)
    }

    /// Returns a node that matches any text of at least `fewest` characters.
    fn any_text(&mut self, fewest: u32) -> NodeId {
        let character = self.rules.any_character();
        self.rules.repeat(character, Times { fewest, most: None })
    }

    /// Returns a node that matches what `kept` does, except for the texts that consist of a match
    /// of `before`, one of `texts`, and at least `fewest_after` more characters. Empty `texts` are
    /// ignored.
    fn without(
        &mut self,
        kept: NodeId,
        before: NodeId,
        texts: &[&str],
        fewest_after: u32,
    ) -> NodeId {
        let mut text_nodes = Vec::new();
        for text in texts {
            if !text.is_empty() {
                text_nodes.push(self.rules.text(text));
            }
        }
        if text_nodes.is_empty() {
            return kept;
        }
        let middle = self.rules.choice(text_nodes);
        let after = self.any_text(fewest_after);
        let removed = self.rules.sequence([before, middle, after]);
        self.rules.add(Node::Except { kept, removed })
    }

    /// Returns a node that matches any text that holds none of `excluded`.
    fn free_text(&mut self, excluded: &[&str]) -> NodeId {
        let any = self.any_text(0);
        self.without(any, any, excluded, 0)
    }

    /// Returns a node that matches what `text` does, unless that starts with one of `starts`.
    fn not_starting_with(&mut self, text: NodeId, starts: &[&str]) -> NodeId {
        let nothing = self.rules.sequence([]);
        self.without(text, nothing, starts, 0)
    }

    /// Returns a node that matches any text that ends with `end`, and in which none of `excluded`
    /// ends before the last character.
    fn text_through(&mut self, end: &str, excluded: &[&str]) -> NodeId {
        let any = self.any_text(0);
        let end = self.rules.text(end);
        let text = self.rules.sequence([any, end]);
        self.without(text, any, excluded, 1)
    }
}

/// Returns the trigger that `begin` starts with, or `None` unless there is exactly one. An empty
/// trigger does not count.
fn only_trigger_of<'a>(begin: &str, triggers: &[&'a str]) -> Option<&'a str> {
    let mut matching = triggers
        .iter()
        .copied()
        .filter(|trigger| !trigger.is_empty() && begin.starts_with(trigger));
    let first = matching.next()?;
    if matching.next().is_some() { None } else { Some(first) }
}
