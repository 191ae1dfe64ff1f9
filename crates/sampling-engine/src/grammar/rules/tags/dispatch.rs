//! The formats that are free text in which a trigger has to be followed by something.
//!
//! They are `triggered_tags` and `dispatch`, whose triggers are texts, and `token_triggered_tags` and `token_dispatch`,
//! whose triggers are tokens.

use std::collections::BTreeMap;

use super::located::Located;
use super::{Ends, TagReader};
use crate::grammar::rules::tokens::TokenSet;
use crate::grammar::rules::{Node, NodeId, Times};

/// With more triggers than this, free text is written as false starts if it can be.
const MOST_FUSED_TRIGGERS: usize = 8;

/// A text that starts with a trigger, and the node of what follows that text.
struct Triggered<'a> {
    trigger: &'a str,
    begin: &'a str,
    rest: NodeId,
}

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
        let finder = TriggerFinder::new(triggers);
        let mut all = Vec::new();
        for tag in format.at("tags").items()? {
            let begin = tag.at("begin").text()?;
            self.rules.allowance.spend(finder.steps_for(begin))?;
            let Some(trigger) = finder.only_trigger_of(begin) else {
                return Err(tag.fault("its begin must start with exactly one of the triggers"));
            };
            all.push(Triggered { trigger, begin, rest: self.tag_after_begin(&tag)? });
        }
        self.after_free_text(&all, &excluded)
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
        let mut all = Vec::new();
        for [trigger, content] in &rules {
            let trigger = trigger.text()?;
            all.push(Triggered { trigger, begin: trigger, rest: self.format(content, ends)? });
        }
        self.after_free_text(&all, &excluded)
    }

    /// Puts free text that holds none of `excluded` before each of `all`.
    fn after_free_text(
        &mut self,
        all: &[Triggered<'_>],
        excluded: &[&str],
    ) -> Result<Dispatch, String> {
        let mut at_once = Vec::new();
        let mut by_trigger: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
        for (number, triggered) in all.iter().enumerate() {
            let begin = self.rules.fixed_text(triggered.begin, self.table);
            at_once.push(self.rules.sequence([begin, triggered.rest]));
            by_trigger.entry(triggered.trigger).or_default().push(number);
        }
        if by_trigger.len() > MOST_FUSED_TRIGGERS
            && let Some(free_text) = self.rules.text_with_false_starts(excluded)?
        {
            let any = self.rules.choice(at_once.clone());
            let after_text = vec![self.rules.sequence([free_text, any])];
            return Ok(Dispatch { free_text, at_once, after_text });
        }

        let free_text = self.rules.free_text(excluded, None);
        let mut after_text = Vec::new();
        for (trigger, numbers) in by_trigger {
            // A greedy lexer would carry free text on into the first characters of a trigger. So the text and the
            // trigger that ends it are made one terminal, which all the tags of that trigger share.
            let mut text_through = None;
            for number in numbers {
                self.rules.allowance.check_room_for(0)?;
                let Triggered { begin, rest, .. } = all[number];
                // A special token is never cut in two, and free text ends before it anyway.
                let has_special = (0..trigger.len())
                    .any(|at| self.table.special_token_starting(&begin.as_bytes()[at..]).is_some());
                after_text.push(if has_special {
                    self.rules.sequence([free_text, at_once[number]])
                } else {
                    let text = *text_through
                        .get_or_insert_with(|| self.rules.text_through(trigger, excluded));
                    let remainder = self.rules.fixed_text(&begin[trigger.len()..], self.table);
                    let remainder = self.rules.sequence([remainder, rest]);
                    self.rules.sequence([text, remainder])
                });
            }
        }
        Ok(Dispatch { free_text, at_once, after_text })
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

/// Reads a list of rules, each of which is a trigger and a format.
fn pairs<'a>(rules: &Located<'a>) -> Result<Vec<[Located<'a>; 2]>, String> {
    let pair = |rule: Located<'a>| {
        rule.items()?.try_into().map_err(|_| rule.fault("expected a trigger and a format"))
    };
    rules.items()?.into_iter().map(pair).collect()
}

/// Finds the trigger of a tag without comparing it with every trigger.
struct TriggerFinder<'a> {
    /// How many times each trigger is listed. An empty trigger does not count.
    counts: BTreeMap<&'a str, usize>,
    longest: usize,
}

impl<'a> TriggerFinder<'a> {
    fn new(triggers: Vec<&'a str>) -> Self {
        let longest = triggers.iter().map(|trigger| trigger.len()).max().unwrap_or(0);
        let mut counts = BTreeMap::new();
        for trigger in triggers {
            *counts.entry(trigger).or_default() += 1;
        }
        Self { counts, longest }
    }

    /// The steps that looking up every start of `begin` takes.
    fn steps_for(&self, begin: &str) -> usize {
        self.longest.min(begin.len()).saturating_pow(2) / 64
    }

    /// Returns the trigger that `begin` starts with, or `None` unless there is exactly one.
    fn only_trigger_of(&self, begin: &str) -> Option<&'a str> {
        let starts = (1..=self.longest.min(begin.len())).filter_map(|len| begin.get(..len));
        let mut matching = starts.filter_map(|start| self.counts.get_key_value(start));
        let (&first, &count) = matching.next()?;
        if count > 1 || matching.next().is_some() { None } else { Some(first) }
    }
}
