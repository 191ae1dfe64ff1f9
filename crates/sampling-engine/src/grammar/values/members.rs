//! The rules for which members an object has, and in what order.
//!
//! A rule of llguidance can have a parameter of 64 bits, which its alternatives test and change. That holds the set of
//! the members so far if they come in any order, and otherwise their number if that is limited.

use super::lark::{Expr, Lark, joined};
use crate::schema::{Lengths, MOST_TRACKED_PROPERTIES};

/// An object's members, each written as its key and its value.
pub(super) struct Members {
    pub(super) named: Vec<Member>,
    /// The members whose keys are not named. Each can come any number of times.
    pub(super) others: Vec<String>,
    /// The range of the number of members.
    pub(super) lengths: Lengths,
}

pub(super) struct Member {
    pub(super) body: String,
    pub(super) is_required: bool,
}

/// What stands before, between and after an object's members.
pub(super) struct Punctuation {
    pub(super) open: Expr,
    pub(super) comma: Expr,
    pub(super) close: Expr,
    /// What stands for `close` when there is no member. `open` has then taken all the white space that is allowed.
    pub(super) close_at_once: Expr,
}

impl Punctuation {
    /// Writes exactly these members, or these items of an array.
    pub(super) fn around(&self, members: &[impl ToString]) -> String {
        let Self { open, comma, close, close_at_once } = self;
        let close = if members.is_empty() { close_at_once } else { close };
        format!("{open} {} {close}", joined(members, &format!(" {comma} ")))
    }
}

impl Members {
    /// Returns the rule of the whole object.
    pub(super) fn write(
        self,
        lark: &mut Lark,
        punctuation: &Punctuation,
        has_any_order: bool,
    ) -> Expr {
        let can_be_empty =
            self.lengths.fewest == 0 && !self.named.iter().any(|member| member.is_required);
        let mut options = if self.lengths.most == Some(0) {
            Vec::new()
        } else if has_any_order && !self.named.is_empty() {
            self.in_any_order(lark, punctuation)
        } else {
            Vec::from_iter(self.in_order(lark, punctuation))
        };
        if can_be_empty {
            options.push(punctuation.close_at_once.to_string());
        }
        if options.is_empty() {
            return lark.any_of(Vec::new());
        }
        lark.rule(format!("{} ({})", punctuation.open, joined(&options, "|")))
    }

    /// Returns the ways to write at least one member and the object's end. Bit `n` of the parameter says that the named
    /// member `n` has come.
    fn in_any_order(
        mut self,
        lark: &mut Lark,
        Punctuation { comma, close, .. }: &Punctuation,
    ) -> Vec<String> {
        self.named.sort_by_key(|member| !member.is_required);
        let untracked = self.named.split_off(self.named.len().min(MOST_TRACKED_PROPERTIES));
        self.others.extend(untracked.into_iter().map(|member| member.body));
        let count = self.named.len();
        let required_count = self.named.iter().filter(|member| member.is_required).count();
        let Lengths { fewest, most } = self.lengths;
        let most = most.filter(|&most| most < count);

        // The other members follow a named one in a loop, which takes less of the parser than recursion would.
        let other = (!self.others.is_empty()).then(|| lark.rule(joined(&self.others, "|")));
        let more = other
            .as_ref()
            .map_or(String::new(), |other| lark.rule(format!("({comma} {other})*")).to_string());
        let [next, after] = [(); 2].map(|()| lark.new_name());

        let mut options = Vec::new();
        for (bit, member) in self.named.iter().enumerate() {
            let mut condition = format!("bit_clear({bit})");
            if let Some(most) = most.filter(|_| !member.is_required) {
                let room = most - required_count;
                condition =
                    format!("and({condition}, bit_count_lt([{required_count}:{count}], {room}))");
            }
            options.push(format!("{} {more} {after}::set_bit({bit}) %if {condition}", member.body));
        }
        lark.define(&format!("{next}::_"), joined(&options, "|"));

        let has_room = match most {
            Some(most) => format!("bit_count_lt(_, {most})"),
            None => format!("not(is_ones([0:{count}]))"),
        };
        // With other members, the schema asks for no more than one member beyond the required ones.
        let fewest_named = if other.is_some() { 0 } else { fewest };
        // llguidance cannot compare a count with the number of all its bits.
        let mut is_complete = match fewest_named {
            MOST_TRACKED_PROPERTIES.. => "is_ones(_)".into(),
            _ => format!("bit_count_ge(_, {fewest_named})"),
        };
        if required_count > 0 {
            is_complete = format!("and({is_complete}, is_ones([0:{required_count}]))");
        }
        lark.define(
            &format!("{after}::_"),
            format!("{comma} {next}::_ %if {has_room} | {close} %if {is_complete}"),
        );

        let mut starts = vec![format!("{next}::0")];
        starts.extend(other.map(|other| format!("{other} {more} {after}::0")));
        starts
    }

    /// Returns the way to write at least one member and the object's end, with the named members first and in order.
    /// The result is `None` if the object can have no member.
    fn in_order(
        self,
        lark: &mut Lark,
        Punctuation { comma, close, .. }: &Punctuation,
    ) -> Option<String> {
        let counter = Counter::new(self.lengths);
        let Counter { same, raised, .. } = counter;
        // The rules are written from the last member back. `next` takes some member from the current place on, and
        // `after` is what can follow a member before that place.
        let mut next = None;
        let define_after =
            |lark: &mut Lark, after: &str, next: &Option<String>, required_later: usize| {
                let mut options = Vec::new();
                if let Some(next) = next
                    && let Some(condition) = counter.has_room_for(required_later.max(1))
                {
                    options.push(format!("{comma} {next}{same}{condition}"));
                }
                if required_later == 0 {
                    options.push(format!("{close}{}", counter.can_reach_fewest_with(0)));
                }
                lark.define(&format!("{after}{same}"), joined(&options, "|"));
            };
        if !self.others.is_empty() {
            let other = lark.rule(joined(&self.others, "|"));
            let name = lark.new_name();
            if counter.is_used() {
                // llguidance panics if the rule by which it enters a loop is given a changed parameter inside that
                // loop. So this loop has an `after` of its own, and is entered only by `name`.
                let after = lark.new_name();
                lark.define(&format!("{name}{same}"), format!("{other} {after}{raised}"));
                define_after(lark, &after, &Some(name.clone()), 0);
            } else {
                lark.define(&name, format!("{other} ({comma} {other})* {close}"));
            }
            next = Some(name);
        }
        let mut required_later = 0;
        let mut after = lark.new_name();
        define_after(lark, &after, &next, required_later);

        for (later_count, member) in self.named.iter().rev().enumerate() {
            let mut options = Vec::new();
            if let Some(condition) = counter.has_room_for(required_later + 1) {
                options.push(format!("{} {after}{raised}{condition}", member.body));
            }
            if let Some(next) = next.filter(|_| !member.is_required) {
                let available = if self.others.is_empty() { later_count } else { usize::MAX };
                options.push(format!("{next}{same}{}", counter.can_reach_fewest_with(available)));
            }
            required_later += usize::from(member.is_required);
            let name = lark.new_name();
            lark.define(&format!("{name}{same}"), joined(&options, "|"));
            next = Some(name);
            after = lark.new_name();
            define_after(lark, &after, &next, required_later);
        }
        next.map(|next| if counter.is_used() { format!("{next}::0") } else { next })
    }
}

/// Writes the parameter that counts the members of an object in order. It writes nothing if there is no need to count.
#[derive(Clone, Copy)]
struct Counter {
    lengths: Lengths,
    /// What follows a rule's name to give it the same count, and to give it one more.
    same: &'static str,
    raised: &'static str,
}

impl Counter {
    fn new(lengths: Lengths) -> Self {
        // These rules take at least one member anyway.
        let is_needed = lengths.fewest > 1 || lengths.most.is_some();
        let [same, raised] = if is_needed { ["::_", "::incr(_)"] } else { ["", ""] };
        Self { lengths, same, raised }
    }

    fn is_used(self) -> bool {
        !self.same.is_empty()
    }

    /// Returns the condition that `count` more members fit, or `None` if they never do.
    fn has_room_for(self, count: usize) -> Option<String> {
        match self.lengths.most {
            Some(most) => Some(format!(" %if le(_, {})", most.checked_sub(count)?)),
            None => Some(String::new()),
        }
    }

    /// Returns the condition that `count` more members would make enough.
    fn can_reach_fewest_with(self, count: usize) -> String {
        if self.is_used() {
            format!(" %if ge(_, {})", self.lengths.fewest.saturating_sub(count))
        } else {
            String::new()
        }
    }
}
