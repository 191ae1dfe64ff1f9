//! The syntax tree of a grammar in Lark. It borrows its names and literals from the grammar's text.

use std::collections::BTreeMap;

use llguidance::earley::{ParamCond, ParamExpr};
use serde::Deserialize;

/// Who wrote a text in Lark.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::grammar) enum Author {
    Request,
    /// This crate, for a grammar of another kind. Only such a text can have [`Term::Multiples`].
    Library,
}

/// One grammar, whose names are its own.
#[derive(Default)]
pub(in crate::grammar) struct Document<'a> {
    pub(in crate::grammar) rules: BTreeMap<&'a str, Rule<'a>>,
    pub(super) terminals: BTreeMap<&'a str, Term<'a>>,
    /// What `%ignore` lets stand between terminals.
    pub(super) ignored: Vec<Term<'a>>,
    pub(super) options: Options,
}

/// The settings of `%llguidance` that have an effect here.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub(super) struct Options {
    pub(super) allow_invalid_utf8: bool,
    pub(super) allow_initial_skip: bool,
    pub(super) ignore_once: bool,
}

pub(in crate::grammar) struct Rule<'a> {
    pub(in crate::grammar) body: Term<'a>,
    /// Whether the rule is defined as `name::_`, and so takes a parameter.
    pub(super) is_parametric: bool,
    /// What stands in square brackets after the rule's name, if anything does.
    pub(super) attributes: Option<Box<Attributes<'a>>>,
}

/// The attributes of a rule. Those for captures are left out, as nothing reads a capture.
#[derive(Default)]
pub(super) struct Attributes<'a> {
    pub(super) ending: Option<Ending<'a>>,
    pub(super) max_tokens: Option<usize>,
}

/// What ends a rule that is one terminal.
pub(super) enum Ending<'a> {
    /// `stop=`: the first match of this term, which is then left for what comes next.
    Stop(Term<'a>),
    /// `suffix=`: the first match of this term, which is a part of the rule. For `lazy`, the term is empty.
    Suffix(Term<'a>),
}

pub(in crate::grammar) enum Term<'a> {
    /// The name of a rule or a terminal.
    Name(&'a str),
    /// The name of a parametric rule, with its argument.
    Call(&'a str, ParamExpr),
    /// A text as it is written, with its quotation marks and any flag `i`.
    Text(&'a str),
    /// A regular expression as it is written, with its slashes and flags.
    Regex(&'a str),
    /// One character from the first to the second.
    Range(char, char),
    /// Tokens as they are written: `<name>` or `<[ids]>`.
    Tokens(&'a str),
    /// `@name`, which is another grammar of the list.
    Reference(&'a str),
    /// `%lark { … }`.
    Nested(Box<Document<'a>>),
    /// The JSON Schema after `%json`.
    Json(&'a str),
    /// The JSON after `%regex`, which asks for the substrings of a text.
    Substrings(&'a str),
    /// `%multiples digits places`: the numbers without a sign that are multiples of `digits` × 10^−`places`.
    Multiples(u32, u32),
    Not(Box<Term<'a>>),
    /// A term with its fewest and its most repeats. `None` is no limit.
    Repeat(Box<Term<'a>>, u32, Option<u32>),
    Sequence(Vec<Term<'a>>),
    Intersection(Vec<Term<'a>>),
    Choice(Vec<Term<'a>>),
    /// An alternative with the condition after its `%if`.
    Conditional(Box<(Term<'a>, ParamCond)>),
}
