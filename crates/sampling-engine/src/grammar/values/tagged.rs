//! The grammar of arguments that each stand between tags, such as `<parameter=port>Oban</parameter>`.
//!
//! A string has no quotation marks there, so it ends only with the tag after it. Each value is therefore fused with that
//! tag, and so is each key.

use std::collections::HashMap;

use super::lark::{Expr, marker_parts};
use super::members::Punctuation;
use super::strings::Content;
use super::writer::{Writer, members_of, with_strings};
use crate::schema::{NodeId, Objects, Schema};
use crate::tools::notation::Tags;
use crate::tools::template::LONGEST_WORD;
use crate::vocabulary::marker::Marker;

impl Writer<'_> {
    /// Matches an object's properties between `tags`, and then any one of `closings`.
    pub(super) fn tagged_object(
        &mut self,
        schema: &Schema,
        objects: &Objects,
        tags: &Tags,
        closings: &[Marker],
    ) -> Expr {
        let gap = self.lark.regex(&self.style.gap);
        let mut ends = Vec::new();
        for closing in closings {
            ends.push(self.lark.fuse(&[vec![gap.clone()], marker_parts(closing)].concat()));
        }
        let close = if ends.is_empty() { Expr::text("") } else { self.lark.any_of(ends) };

        // All the keys share this terminal. llguidance compiles one much faster if it starts with a fixed text.
        let opening = self.lark.fuse(&[vec![gap.clone()], marker_parts(&tags.before_key)].concat());

        let filler = if tags.has_word {
            self.lark.regex(&format!("[A-Za-z0-9]{{1,{LONGEST_WORD}}}"))
        } else {
            gap
        };

        let mut values = HashMap::new();
        let members = members_of(schema, objects, |keys, node| {
            let mut head = vec![self.tagged_key(keys, tags)];
            head.extend(marker_parts(&tags.after_key));
            if !tags.before_value.is_empty() {
                head.push(filler.clone());
                head.extend(marker_parts(&tags.before_value));
            }
            let head = self.lark.fuse(&head);
            let value = values.entry(node).or_insert_with(|| self.tagged_value(schema, node, tags));
            format!("{opening} {head} {value}")
        });
        let punctuation = Punctuation {
            open: Expr::text(""),
            comma: Expr::text(""),
            close_at_once: close.clone(),
            close,
        };
        members.write(self.lark, &punctuation, self.has_any_order)
    }

    fn tagged_key(&mut self, keys: Content<'_>, tags: &Tags) -> Expr {
        let written = keys.write_before(self.lark, &tags.after_key, self.table);
        let written = self.without_excluded(keys, written);
        if !matches!(keys, Content::OtherKeys(..)) {
            return written;
        }
        // A key of the model's own is one line with no tag in it, so that a tag left open cannot swallow the rest.
        let one_line = self.lark.regex(r"[^\x00-\x1f<]+");
        let free_keys = self.lark.all_of(&[written, one_line], Vec::new());
        self.with_example_key(keys, free_keys)
    }

    /// Matches a value that fits `node`, and the tag after it.
    fn tagged_value(&mut self, schema: &Schema, node: NodeId, tags: &Tags) -> Expr {
        let kinds = schema.kinds(&[node]);
        let gap = self.lark.regex(&self.style.gap);
        // With labels, no text could be both a string and another value.
        let is_labelled = self.style.labels.is_some();
        let [string_label, other_label] = self.style.labels.unwrap_or_default().map(Expr::text);
        let mut options = Vec::new();
        for branch in schema.branches(node) {
            with_strings(branch, |content| {
                let text =
                    self.tagged_string(content, tags, !is_labelled && kinds.bracket_opens_json());
                options.push(vec![string_label.clone(), text]);
            });
            // Where every text is a valid string, the other values add no text to the grammar.
            if is_labelled || !kinds.any_string {
                for value in self.all_but_strings(schema, branch, true) {
                    options.push(vec![other_label.clone(), gap.clone(), value, gap.clone()]);
                }
            }
        }
        let end = marker_parts(&tags.after_value);
        let options = options
            .into_iter()
            .map(|option| self.lark.fuse(&[&option[..], &end[..]].concat()))
            .collect();
        self.lark.any_of(options)
    }

    /// Matches the text between the tags of a string. With `bracket_opens_json`, that cannot start with a bracket.
    fn tagged_string(
        &mut self,
        content: Content<'_>,
        tags: &Tags,
        bracket_opens_json: bool,
    ) -> Expr {
        let text = content.write_before(self.lark, &tags.after_value, self.table);
        let mut text = self.without_excluded(content, text);
        let is_any = matches!(content, Content::Meeting(strings) if strings.are_any());
        if tags.is_padded && !is_any {
            // A reader takes a line break off either side. So a string has both, or has none of its own at its ends.
            let padded = self.lark.fuse(&[Expr::text("\n"), text.clone(), Expr::text("\n")]);
            let has_no_line_break = matches!(content, Content::OneOf(texts) if !texts.iter().any(|it| it.contains('\n')));
            if !has_no_line_break {
                let with_line_break = self.lark.regex(r"\n(?s:.*)|(?s:.*)\n");
                text = self.lark.all_of(&[text], vec![with_line_break]);
            }
            text = self.lark.any_of(vec![padded, text]);
        }
        if bracket_opens_json {
            let like_json = self.lark.regex(r"[ \t\n\r]*[\[{](?s:.*)");
            text = self.lark.all_of(&[text], vec![like_json]);
        }
        text
    }
}
