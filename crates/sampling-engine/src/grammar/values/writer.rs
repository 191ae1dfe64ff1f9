//! The grammar of the values that fit a schema, in JSON or in a notation that is written like it.

use std::collections::HashMap;

use serde_json::Value;

use super::lark::{Expr, Lark, marker_parts, repetition};
use super::members::{Member, Members, Punctuation};
use super::numbers;
use super::spelling::{PYTHON_ESCAPES, Spelling};
use super::strings::Content;
use super::style::Style;
use crate::schema::{ANYTHING, Arrays, Branch, NodeId, Objects, Schema};
use crate::tools::notation::Notation;
use crate::vocabulary::TokenTable;

/// A key that can stand with no quotation marks, because nothing in it could be taken for punctuation.
const BARE_KEY: &str = r#"[^\x00-\x20\x7f,:=(){}\[\]"'<\\]+"#;

/// Writes the values of schemas in one notation. Inside tagged arguments, that is JSON.
pub(super) struct Writer<'a> {
    pub(super) lark: &'a mut Lark,
    pub(super) table: &'a TokenTable,
    notation: &'a Notation,
    pub(super) style: &'a Style,
    /// The expression of each node of the current schema that has been asked for.
    known: HashMap<NodeId, Expr>,
    /// The nodes whose rules have a name and no body yet. They wait here, so that deep schemas need no deep recursion.
    unwritten: Vec<(NodeId, String)>,
    /// Whether the properties of the current schema come in any order.
    pub(super) has_any_order: bool,
    /// Whether the schema lists a key or a string that holds one of the style's excluded texts.
    pub(super) lists_excluded: bool,
}

/// Where an object stands. Python's keyword arguments are written otherwise than the dictionaries among them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Level {
    Arguments,
    Nested,
}

impl<'a> Writer<'a> {
    pub(super) fn new(
        lark: &'a mut Lark,
        table: &'a TokenTable,
        notation: &'a Notation,
        style: &'a Style,
    ) -> Self {
        Self {
            lark,
            table,
            notation,
            style,
            known: HashMap::new(),
            unwritten: Vec::new(),
            has_any_order: false,
            lists_excluded: false,
        }
    }

    /// Writes all the rules that have been asked for, after which the writer can go on to another schema.
    pub(super) fn finish(&mut self, schema: &Schema) {
        while let Some((node, name)) = self.unwritten.pop()
            && !self.lark.is_full()
        {
            let options = self.options(schema, node);
            let body = self.lark.any_of(options);
            self.lark.define(&name, body);
        }
        // Only the node of any value is the same in every schema.
        self.known.retain(|&node, _| node == ANYTHING);
    }

    /// Returns the expression of the values that fit `node`.
    pub(super) fn node(&mut self, schema: &Schema, node: NodeId) -> Expr {
        if let Some(known) = self.known.get(&node) {
            return known.clone();
        }
        let expression = if schema.kinds(&[node]).containers {
            let name = self.lark.new_name();
            self.unwritten.push((node, name.clone()));
            Expr::Rule(name)
        } else {
            let options = self.options(schema, node);
            self.lark.any_of(options)
        };
        self.known.insert(node, expression.clone());
        expression
    }

    fn options(&mut self, schema: &Schema, node: NodeId) -> Vec<Expr> {
        let takes_python_words = matches!(self.notation, Notation::Python | Notation::Gemma { .. });
        let mut options = Vec::new();
        for branch in schema.branches(node) {
            options.extend(self.all_but_strings(schema, branch, takes_python_words));
            with_strings(branch, |content| options.push(self.string(content)));
        }
        options
    }

    /// Returns the ways to write the values of a branch that are not strings.
    pub(super) fn all_but_strings(
        &mut self,
        schema: &Schema,
        branch: &Branch,
        takes_python_words: bool,
    ) -> Vec<Expr> {
        if self.lark.is_full() {
            return Vec::new();
        }
        let mut constants = Vec::new();
        let mut options = Vec::new();
        if let Some(values) = &branch.values {
            constants.extend(values.iter().filter(|value| !value.is_string()));
        } else {
            constants.extend(Some(&Value::Null).filter(|_| branch.takes_null));
            constants.extend(
                [&Value::Bool(true), &Value::Bool(false)]
                    .into_iter()
                    .filter(|_| branch.takes_booleans),
            );
            options
                .extend(branch.numbers.as_ref().map(|numbers| numbers::write(self.lark, numbers)));
            options.extend(branch.arrays.as_ref().map(|arrays| self.array(schema, arrays)));
            options.extend(
                branch.objects.as_ref().map(|objects| self.object(schema, objects, Level::Nested)),
            );
        }
        options.extend(constants.into_iter().map(|value| self.constant(value, takes_python_words)));
        options
    }

    /// Matches exactly `value`.
    fn constant(&mut self, value: &Value, takes_python_words: bool) -> Expr {
        let nested_takes_words = matches!(self.notation, Notation::Python | Notation::Gemma { .. });
        let python_word = match value {
            Value::Null => "None",
            Value::Bool(true) => "True",
            Value::Bool(false) => "False",
            Value::Number(number) => return numbers::constant(self.lark, number),
            Value::String(text) => return self.string(Content::OneOf(&[text])),
            Value::Array(items) => {
                let items: Vec<Expr> =
                    items.iter().map(|item| self.constant(item, nested_takes_words)).collect();
                let body = self.punctuation('[', ']').around(&items);
                return self.lark.rule(body);
            }
            Value::Object(members) => {
                let mut written = Vec::new();
                for (key, member) in members {
                    let key = self.named_key(key, Level::Nested);
                    written.push(format!("{key} {}", self.constant(member, nested_takes_words)));
                }
                let body = self.punctuation('{', '}').around(&written);
                return self.lark.rule(body);
            }
        };
        let mut words = vec![Expr::text(&value.to_string())];
        words.extend(takes_python_words.then(|| Expr::text(python_word)));
        self.lark.any_of(words)
    }

    /// Matches a string with its quotation marks.
    fn string(&mut self, content: Content<'_>) -> Expr {
        let (quotes, letters): (&[char], &str) = match self.notation {
            Notation::Json | Notation::Tagged(_) => (&['"'], &self.style.escapes),
            Notation::Python => (&['"', '\''], PYTHON_ESCAPES),
            Notation::Gemma { quote } => {
                let inside = content.write_before(self.lark, quote, self.table);
                let inside = self.without_excluded(content, inside);
                return self
                    .lark
                    .fuse(&[marker_parts(quote), vec![inside], marker_parts(quote)].concat());
            }
        };
        let mut options = Vec::new();
        for &quote in quotes {
            let mark = Expr::text(&quote.to_string());
            let inside = content.write(self.lark, Spelling::Escaped { quote, letters });
            let inside = self.without_excluded(content, inside);
            options.push(self.lark.fuse(&[mark.clone(), inside, mark]));
        }
        self.lark.any_of(options)
    }

    /// Narrows `written`, which matches `content`, to the texts that hold none of the style's excluded ones.
    pub(super) fn without_excluded(&mut self, content: Content<'_>, written: Expr) -> Expr {
        let excluded = &self.style.excluded;
        match content {
            _ if excluded.is_empty() => written,
            Content::Meeting(strings) if !strings.patterns.is_empty() => written,
            Content::OneOf(texts) => {
                self.lists_excluded |=
                    texts.iter().any(|text| excluded.iter().any(|it| text.contains(it)));
                written
            }
            Content::Meeting(_) | Content::OtherKeys(..) => {
                let any = self.lark.regex("(?s:.*)");
                let middle = self.lark.any_of(excluded.iter().map(|it| Expr::text(it)).collect());
                let holding = self.lark.fuse(&[any.clone(), middle, any]);
                self.lark.all_of(&[written], vec![holding])
            }
        }
    }

    /// Returns a terminal that matches the same unquoted `keys` as `written`, with one of them as an option of its own.
    ///
    /// When llguidance compiles an intersection, it searches for a text that fits. With many tools those searches would
    /// use up its fuel, and an option that is a fixed text makes them needless.
    pub(super) fn with_example_key(&mut self, keys: Content<'_>, written: Expr) -> Expr {
        const EXAMPLE: &str = "other";
        let Content::OtherKeys(objects, _) = keys else { return written };
        let is_among_keys = objects.patterns.is_empty()
            && self.style.excluded.is_empty()
            && objects.named.iter().all(|property| property.key != EXAMPLE);
        if is_among_keys { self.lark.any_of(vec![written, Expr::text(EXAMPLE)]) } else { written }
    }

    /// Returns brackets and a comma. Each takes the white space beside it, which thus needs no terminal of its own.
    fn punctuation(&mut self, open: char, close: char) -> Punctuation {
        let Style { space, item_separator, .. } = self.style;
        Punctuation {
            open: self.lark.regex(&format!(r"\{open}{space}")),
            comma: self.lark.regex(&format!("{space}{item_separator}{space}")),
            close: self.lark.regex(&format!(r"{space}\{close}")),
            close_at_once: Expr::text(&close.to_string()),
        }
    }

    fn array(&mut self, schema: &Schema, arrays: &Arrays) -> Expr {
        let Punctuation { open, comma, close, close_at_once } = self.punctuation('[', ']');
        let fewest = arrays.lengths.fewest;
        // An array ends before the first item that no value fits.
        let impossible_at =
            arrays.first.iter().chain([&arrays.rest]).position(|&item| !schema.can_fit(item));
        let most = [arrays.lengths.most, impossible_at].into_iter().flatten().min();

        // The first item has no comma, so it is written by itself even if the schema does not single it out.
        let single_count = arrays.first.len().max(1).min(most.unwrap_or(usize::MAX));
        // The pieces of the current rule are collected from the last item back.
        let mut pieces = Vec::new();
        if most.is_none_or(|most| most > single_count) {
            let later = format!("({comma} {})", self.node(schema, arrays.rest));
            pieces.push(repetition(
                later,
                fewest.saturating_sub(single_count),
                most.map(|most| most - single_count),
            ));
        }
        let in_order = |pieces: &mut Vec<String>| Vec::from_iter(pieces.drain(..).rev()).join(" ");
        for index in (1..single_count).rev() {
            pieces.push(format!("{comma} {}", self.node(schema, arrays.item(index))));
            if index >= fewest {
                let optional = self.lark.rule(format!("({})?", in_order(&mut pieces)));
                pieces.push(optional.to_string());
            }
        }
        let items = in_order(&mut pieces);
        let mut options = Vec::new();
        if single_count > 0 {
            options.push(format!("{} {items} {close}", self.node(schema, arrays.item(0))));
        }
        if fewest == 0 {
            options.push(close_at_once.to_string());
        }
        self.lark.rule(format!("{open} ({})", options.join(" | ")))
    }

    pub(super) fn object(&mut self, schema: &Schema, objects: &Objects, level: Level) -> Expr {
        let is_call = level == Level::Arguments && matches!(self.notation, Notation::Python);
        let punctuation =
            if is_call { self.punctuation('(', ')') } else { self.punctuation('{', '}') };
        let members = members_of(schema, objects, |key, value| {
            let key = match key {
                Content::OneOf(&[named]) => self.named_key(named, level),
                others => self.key(others, self.takes_bare_keys(level), level),
            };
            format!("{key} {}", self.node(schema, value))
        });
        members.write(self.lark, &punctuation, self.has_any_order)
    }

    fn takes_bare_keys(&self, level: Level) -> bool {
        match self.notation {
            Notation::Json | Notation::Tagged(_) => false,
            Notation::Python => level == Level::Arguments,
            Notation::Gemma { .. } => true,
        }
    }

    /// Writes a key that the schema names, with its colon. It is bare if the notation's keys are, and if it can be.
    fn named_key(&mut self, key: &str, level: Level) -> String {
        let is_punctuation = |character: char| {
            character.is_ascii_control() || r#",:=(){}[]"'<\"#.contains(character)
        };
        let can_be_bare = !key.is_empty() && key.trim() == key && !key.contains(is_punctuation);
        self.key(Content::OneOf(&[key]), self.takes_bare_keys(level) && can_be_bare, level)
    }

    /// Writes some keys, with the colon or the equals sign after them.
    fn key(&mut self, keys: Content<'_>, is_bare: bool, level: Level) -> String {
        let key = match keys {
            _ if !is_bare => self.string(keys),
            Content::OtherKeys(..) => {
                let wanted = [keys.write(self.lark, Spelling::Raw), self.lark.regex(BARE_KEY)];
                let free_keys = self.lark.all_of(&wanted, Vec::new());
                self.with_example_key(keys, free_keys)
            }
            _ => keys.write(self.lark, Spelling::Raw),
        };
        let key = if is_bare { self.without_excluded(keys, key) } else { key };
        let is_call = level == Level::Arguments && matches!(self.notation, Notation::Python);
        let separator = if is_call { "=" } else { &self.style.key_separator };
        let space = &self.style.space;
        format!("{key} {}", self.lark.regex(&format!("{space}{separator}{space}")))
    }
}

/// Calls `visit` with the strings of a branch, if it has any.
pub(super) fn with_strings(branch: &Branch, visit: impl FnOnce(Content<'_>)) {
    match (&branch.values, &branch.strings) {
        (Some(values), _) => {
            let texts: Vec<&str> = values.iter().filter_map(Value::as_str).collect();
            if !texts.is_empty() {
                visit(Content::OneOf(&texts));
            }
        }
        (None, Some(strings)) => visit(Content::Meeting(strings)),
        (None, None) => {}
    }
}

/// Returns the members that an object can have. `write` is given some keys and the node of their values, and writes one
/// such member.
pub(super) fn members_of(
    schema: &Schema,
    objects: &Objects,
    mut write: impl FnMut(Content<'_>, NodeId) -> String,
) -> Members {
    let mut members = Members { named: Vec::new(), others: Vec::new(), lengths: objects.lengths };
    for property in objects.named.iter().filter(|property| schema.can_fit(property.value)) {
        let body = write(Content::OneOf(&[&property.key]), property.value);
        members.named.push(Member { body, is_required: property.is_required });
    }
    for others in objects.others.iter().filter(|others| schema.can_fit(others.value)) {
        members.others.push(write(Content::OtherKeys(objects, others), others.value));
    }
    members
}
