//! Structural tags: vLLM's list of `structures` and `triggers`, and xgrammar's tree of formats.

use serde_json::{Value, json};

use super::{Id, Node, Rules, gbnf};

/// `special` has the special tokens, which stand for their texts wherever a tag has those.
pub(in super::super) fn to_lark(json: &str, special: &[(String, u32)]) -> Result<String, String> {
    let mut tag: Value = serde_json::from_str(json).map_err(|error| error.to_string())?;
    let format = match tag.get_mut("structures").and_then(Value::as_array_mut) {
        Some(structures) => {
            let as_tag = |it: &Value| json!({"begin": it["begin"], "content": {"type": "json_schema", "json_schema": it["schema"]}, "end": it["end"]});
            json!({"type": "triggered_tags", "tags": Vec::from_iter(structures.iter().map(as_tag)), "triggers": tag["triggers"]})
        }
        None => tag.get("format").ok_or("it has neither structures nor a format")?.clone(),
    };
    let mut reader = Reader { rules: Rules::default(), special };
    let root = reader.format(&Place { value: &format, path: "format".into() }, &[])?;
    reader.rules.into_lark(root)
}

/// A value, and the way to it for errors.
struct Place<'a> {
    value: &'a Value,
    path: String,
}

impl<'a> Place<'a> {
    fn at(&self, key: &str) -> Self {
        Self { value: &self.value[key], path: format!("{}.{key}", self.path) }
    }

    fn fault(&self, cause: impl std::fmt::Display) -> String {
        format!("{}: {cause}", self.path)
    }

    fn text(&self) -> Result<&'a str, String> {
        self.value.as_str().ok_or_else(|| self.fault("expected a text"))
    }

    fn flag(&self) -> Result<bool, String> {
        self.value
            .as_bool()
            .or(self.value.is_null().then_some(false))
            .ok_or_else(|| self.fault("expected true or false"))
    }

    fn items(&self) -> Result<Vec<Self>, String> {
        let items = self
            .value
            .as_array()
            .filter(|items| !items.is_empty())
            .ok_or_else(|| self.fault("expected a list of at least one"))?;
        Ok(items
            .iter()
            .enumerate()
            .map(|(at, value)| Self { value, path: format!("{}[{at}]", self.path) })
            .collect())
    }

    /// A text, a list of them, or none.
    fn texts(&self) -> Result<Vec<&'a str>, String> {
        match self.value {
            Value::String(text) => Ok(vec![text]),
            Value::Null => Ok(Vec::new()),
            Value::Array(none) if none.is_empty() => Ok(Vec::new()),
            _ => self.items()?.iter().map(Self::text).collect(),
        }
    }
}

struct Reader<'a> {
    rules: Rules,
    special: &'a [(String, u32)],
}

impl Reader<'_> {
    /// `ends` are those of the tag around it, which free text cannot hold.
    fn format(&mut self, place: &Place<'_>, ends: &[&str]) -> Result<Id, String> {
        let mut repeat = |fewest, most| {
            self.format(&place.at("content"), ends)
                .map(|inner| self.rules.add(Node::Repeat(inner, fewest, most)))
        };
        match place.at("type").text()? {
            "optional" => repeat(0, Some(1)),
            "star" => repeat(0, None),
            "plus" => repeat(1, None),
            "repeat" => {
                let count = |key: &str| {
                    place.value[key].as_u64().and_then(|count| u32::try_from(count).ok())
                };
                match (count("min"), count("max")) {
                    (Some(fewest), most)
                        if most.map_or(place.value["max"] == -1, |most| most >= fewest) =>
                    {
                        repeat(fewest, most)
                    }
                    _ => Err(place
                        .fault("expected a min of at least 0, and a max of at least that or -1")),
                }
            }
            "const_string" => Ok(self.spelt(place.at("value").text()?)),
            "json_schema" => {
                let (style, schema) = (place.at("style"), place.at("json_schema"));
                (style.value.is_null() || style.value == "json")
                    .then_some(())
                    .ok_or_else(|| style.fault("only json is supported"))?;
                match schema.value {
                    Value::Bool(true) => Ok(self.rules.add(Node::Json("%json {}".into()))),
                    Value::Object(_) => {
                        Ok(self.rules.add(Node::Json(format!("%json {}", schema.value))))
                    }
                    _ => Err(schema.fault("expected a JSON Schema")),
                }
            }
            "regex" => {
                self.rules.pattern(place.at("pattern").text()?).map_err(|cause| place.fault(cause))
            }
            "grammar" => gbnf::read(place.at("grammar").text()?, &mut self.rules)
                .map_err(|cause| place.fault(cause)),
            "any_text" => {
                let text = self.free_text(&[&place.at("excludes").texts()?, ends].concat());
                Ok(self.not_starting_with(text, &place.at("excludes_at_start").texts()?))
            }
            kind @ ("sequence" | "or") => {
                let parts: Vec<Id> = place
                    .at("elements")
                    .items()?
                    .iter()
                    .map(|it| self.format(it, ends))
                    .collect::<Result<_, _>>()?;
                Ok(if kind == "or" { self.rules.choice(parts) } else { self.rules.sequence(parts) })
            }
            "tag" => self.tag(place, 0),
            "triggered_tags" => self.triggered_tags(place, ends),
            "tags_with_separator" => {
                let tags = place
                    .at("tags")
                    .items()?
                    .iter()
                    .map(|tag| self.tag(tag, 0))
                    .collect::<Result<_, _>>()?;
                let (mut list, separator) =
                    (self.rules.choice(tags), self.spelt(place.at("separator").text()?));
                if !place.at("stop_after_first").flag()? {
                    let next = self.rules.sequence([separator, list]);
                    let more = self.rules.add(Node::Repeat(next, 0, None));
                    list = self.rules.sequence([list, more]);
                }
                Ok(if place.at("at_least_one").flag()? {
                    list
                } else {
                    self.rules.add(Node::Repeat(list, 0, Some(1)))
                })
            }
            other => Err(place.fault(format!("the type {other} is not supported"))),
        }
    }

    /// A tag without so many of its first bytes.
    fn tag(&mut self, place: &Place<'_>, skipped: usize) -> Result<Id, String> {
        let ends = place.at("end").texts()?;
        (!ends.is_empty())
            .then_some(())
            .ok_or_else(|| place.at("end").fault("expected a text, or a list of texts"))?;
        let (begin, content) = (
            self.spelt(&place.at("begin").text()?[skipped..]),
            self.format(&place.at("content"), &ends)?,
        );
        let ends = ends.iter().map(|end| self.spelt(end)).collect();
        let end = self.rules.choice(ends);
        Ok(self.rules.sequence([begin, content, end]))
    }

    /// Free text, in which each trigger must go on as one of the tags that start with it.
    fn triggered_tags(&mut self, place: &Place<'_>, ends: &[&str]) -> Result<Id, String> {
        let triggers: Vec<&str> =
            place.at("triggers").items()?.iter().map(Place::text).collect::<Result<_, _>>()?;
        let breaks = [&triggers, &place.at("excludes").texts()?, ends].concat();
        let (mut at_once, mut after_text) = (Vec::new(), Vec::new());
        for tag in place.at("tags").items()? {
            let begin = tag.at("begin").text()?;
            let [&trigger] = triggers
                .iter()
                .filter(|trigger| !trigger.is_empty() && begin.starts_with(**trigger))
                .collect::<Vec<_>>()[..]
            else {
                return Err(tag.fault("its begin must start with exactly one of the triggers"));
            };
            // A special token is never cut in two, and free text ends before it anyway.
            let (text, skipped) = match self.first_special(begin) {
                Some((0, ..)) => (self.free_text(&breaks), 0),
                _ => (self.text_through(trigger, &breaks), trigger.len()),
            };
            let (start, rest) = (self.rules.text(&begin[..skipped]), self.tag(&tag, skipped)?);
            at_once.push(self.rules.sequence([start, rest]));
            after_text.push(self.rules.sequence([text, rest]));
        }
        let (first, next, last) =
            (self.rules.choice(at_once), self.rules.choice(after_text), self.free_text(&breaks));
        let more = self.rules.add(Node::Repeat(next, 0, None));
        Ok(match (place.at("at_least_one").flag()?, place.at("stop_after_first").flag()?) {
            (true, true) => first,
            (true, false) => self.rules.sequence([first, more, last]),
            (false, true) => self.rules.choice(vec![next, last]),
            (false, false) => self.rules.sequence([more, last]),
        })
    }

    /// The place, the length and the id of the first special token in a text, and of those the longest.
    fn first_special(&self, text: &str) -> Option<(usize, usize, u32)> {
        let found =
            self.special.iter().filter_map(|(name, id)| Some((text.find(name)?, name.len(), *id)));
        found.min_by_key(|&(at, length, _)| (at, usize::MAX - length))
    }

    fn spelt(&mut self, mut text: &str) -> Id {
        let mut parts = Vec::new();
        while let Some((at, length, id)) = self.first_special(text) {
            parts.extend((at > 0).then(|| self.rules.text(&text[..at])));
            parts.push(self.rules.add(Node::Token(format!("<[{id}]>"))));
            text = &text[at + length..];
        }
        parts.extend((!text.is_empty()).then(|| self.rules.text(text)));
        self.rules.sequence(parts)
    }

    fn any_text(&mut self, fewest: u32) -> Id {
        let character = self.rules.any_character();
        self.rules.add(Node::Repeat(character, fewest, None))
    }

    /// `kept`, less the texts that are `before`, one of `texts`, and then so many characters or more.
    fn without(&mut self, kept: Id, before: Id, texts: &[&str], fewest_after: u32) -> Id {
        let texts: Vec<Id> = texts
            .iter()
            .filter(|text| !text.is_empty())
            .map(|text| self.rules.text(text))
            .collect();
        if texts.is_empty() {
            return kept;
        }
        let (middle, after) = (self.rules.choice(texts), self.any_text(fewest_after));
        let removed = self.rules.sequence([before, middle, after]);
        self.rules.add(Node::Except(kept, removed))
    }

    fn free_text(&mut self, excluded: &[&str]) -> Id {
        let any = self.any_text(0);
        self.without(any, any, excluded, 0)
    }

    fn not_starting_with(&mut self, text: Id, starts: &[&str]) -> Id {
        let nothing = self.rules.sequence([]);
        self.without(text, nothing, starts, 0)
    }

    /// Text that ends with `end`, and has none of `breaks` before its last character.
    fn text_through(&mut self, end: &str, breaks: &[&str]) -> Id {
        let (any, end) = (self.any_text(0), self.rules.text(end));
        let text = self.rules.sequence([any, end]);
        self.without(text, any, breaks, 1)
    }
}
