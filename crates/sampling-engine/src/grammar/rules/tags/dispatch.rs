//! The formats that are free text in which a trigger has to be followed by something.
//!
//! They are `triggered_tags` and `dispatch`, whose triggers are texts, and `token_triggered_tags` and `token_dispatch`,
//! whose triggers are tokens.

use super::located::Located;
use super::{Ends, TagReader};
use crate::grammar::rules::tokens::TokenSet;
use crate::grammar::rules::{Node, NodeId, Times};

/// The parts from which any of these formats is put together.
struct Dispatch {
    /// Matches free text with no trigger in it.
    free_text: NodeId,
    /// Each matches a trigger and what follows it.
    at_once: Vec<NodeId>,
    /// Each matches free text, then a trigger, and what follows that.
    after_text: Vec<NodeId>,
}

impl TagReader<'_> {
    /// Reads a format whose type is `kind`, which is one of the four.
    pub(super) fn dispatch(
        &mut self,
        kind: &str,
        format: &Located<'_>,
        ends: &Ends<'_>,
    ) -> Result<NodeId, String> {
        let Dispatch { free_text, at_once, after_text } = match kind {
            "triggered_tags" => self.triggered_tags(format, ends)?,
            "dispatch" => self.text_dispatch(format, ends)?,
            _ => self.token_dispatch(format, ends)?,
        };
        let at_once = self.rules.choice(at_once);
        let after_text = self.rules.choice(after_text);
        let more = self.rules.repeat(after_text, Times::ZERO_OR_MORE);

        let at_least_one = format.at("at_least_one").flag(false)?;
        let at_most_one =
            format.at("stop_after_first").flag(false)? || !format.at("loop").flag(true)?;
        Ok(match (at_least_one, at_most_one) {
            (true, true) => at_once,
            (true, false) => self.rules.sequence([at_once, more, free_text]),
            (false, true) => self.rules.choice(vec![after_text, free_text]),
            (false, false) => self.rules.sequence([more, free_text]),
        })
    }

    fn triggered_tags(
        &mut self,
        format: &Located<'_>,
        ends: &Ends<'_>,
    ) -> Result<Dispatch, String> {
        let triggers = format.at("triggers").items()?;
        let triggers: Vec<&str> = triggers.iter().map(Located::text).collect::<Result<_, _>>()?;
        let excluded = [&triggers[..], &format.at("excludes").texts()?, &ends.texts].concat();
        let mut dispatch = Dispatch::new(self.rules.free_text(&excluded, None));
        for tag in format.at("tags").items()? {
            let begin = tag.at("begin").text()?;
            let Some(trigger) = only_trigger_of(begin, &triggers) else {
                return Err(tag.fault("its begin must start with exactly one of the triggers"));
            };
            let rest = self.tag_after_begin(&tag)?;
            self.add_text_trigger(&mut dispatch, begin, trigger.len(), rest, &excluded);
        }
        Ok(dispatch)
    }

    fn text_dispatch(&mut self, format: &Located<'_>, ends: &Ends<'_>) -> Result<Dispatch, String> {
        let rules = pairs(&format.at("rules"))?;
        let mut excluded = [&format.at("excludes").texts()?[..], &ends.texts].concat();
        for [trigger, _] in &rules {
            match trigger.text()? {
                "" => return Err(trigger.fault("expected a text that is not empty")),
                text => excluded.push(text),
            }
        }
        let mut dispatch = Dispatch::new(self.rules.free_text(&excluded, None));
        for [trigger, content] in &rules {
            let trigger = trigger.text()?;
            let rest = self.format(content, ends)?;
            self.add_text_trigger(&mut dispatch, trigger, trigger.len(), rest, &excluded);
        }
        Ok(dispatch)
    }

    /// Adds the text `begin`, whose first `trigger_len` bytes are a trigger, and then `rest`.
    ///
    /// A greedy lexer would carry free text on into the first characters of a trigger. So the text and the trigger that
    /// ends it are made one terminal.
    fn add_text_trigger(
        &mut self,
        dispatch: &mut Dispatch,
        begin: &str,
        trigger_len: usize,
        rest: NodeId,
        excluded: &[&str],
    ) {
        let whole = self.rules.fixed_text(begin, self.table);
        let at_once = self.rules.sequence([whole, rest]);
        dispatch.at_once.push(at_once);
        // A special token is never cut in two, and free text ends before it anyway.
        let has_special = (0..trigger_len)
            .any(|at| self.table.special_token_starting(&begin.as_bytes()[at..]).is_some());
        dispatch.after_text.push(if has_special {
            self.rules.sequence([dispatch.free_text, at_once])
        } else {
            let text = self.rules.text_through(&begin[..trigger_len], excluded);
            let remainder = self.rules.fixed_text(&begin[trigger_len..], self.table);
            let remainder = self.rules.sequence([remainder, rest]);
            self.rules.sequence([text, remainder])
        });
    }

    /// Reads a `token_triggered_tags` or a `token_dispatch`.
    fn token_dispatch(
        &mut self,
        format: &Located<'_>,
        ends: &Ends<'_>,
    ) -> Result<Dispatch, String> {
        let mut triggers = format.at("trigger_tokens").tokens(self.table)?;
        let mut at_once = Vec::new();
        if format.value["type"] == "token_dispatch" {
            for [trigger, content] in pairs(&format.at("rules"))? {
                let id = trigger.token(self.table)?;
                triggers.push(id);
                let parts =
                    [self.rules.add(Node::Token(TokenSet::Only(id))), self.format(&content, ends)?];
                at_once.push(self.rules.sequence(parts));
            }
        } else {
            for tag in format.at("tags").items()? {
                let begin = tag.at("begin");
                if !begin.value.is_object() || !triggers.contains(&begin.token(self.table)?) {
                    return Err(begin.fault("expected one of the trigger tokens"));
                }
                at_once.push(self.tag(&tag)?);
            }
        }
        let free_token = self.other_token(format, ends, &triggers)?;
        let free_text = self.rules.repeat(free_token, Times::ZERO_OR_MORE);
        let after_text =
            at_once.iter().map(|&triggered| self.rules.sequence([free_text, triggered])).collect();
        Ok(Dispatch { free_text, at_once, after_text })
    }
}

impl Dispatch {
    fn new(free_text: NodeId) -> Self {
        Self { free_text, at_once: Vec::new(), after_text: Vec::new() }
    }
}

/// Reads a list of rules, each of which is a trigger and a format.
fn pairs<'a>(rules: &Located<'a>) -> Result<Vec<[Located<'a>; 2]>, String> {
    let pair = |rule: Located<'a>| {
        rule.items()?.try_into().map_err(|_| rule.fault("expected a trigger and a format"))
    };
    rules.items()?.into_iter().map(pair).collect()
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
