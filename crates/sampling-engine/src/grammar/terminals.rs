//! Building terminals, which are expressions of derivre, llguidance's library of regular expressions.
//!
//! Every terminal of every kind of grammar is built here, because derivre needs two kinds of protection:
//!
//! - It panics on a choice between two expressions that spell the same text in different pieces, such as `"yes"` and
//!   `"y" "es"`. [`Terminals::choice`] keeps only one of them.
//! - It matches by taking the *derivative* of an expression, which is what remains to be matched after one byte, and it
//!   looks at its fuel only between derivatives. One derivative can take gigabytes. So a [`Shape`] is kept for each
//!   expression, from which that cost is estimated and paid in advance.

use std::collections::HashMap;

use llguidance::derivre::{ExprRef, RegexAst, RegexBuilder};
use llguidance::earley::lexerspec::LexerSpec;
use llguidance::substring::substring;
use regex_syntax::hir::{Class, ClassUnicode, Hir, HirKind, Look};

use super::allowance::Allowance;
use super::literals::class_pattern;

/// The most loops inside each other in one terminal. Each can multiply the cost of a derivative.
const DEEPEST_LOOPS: usize = 32;

/// The most operands of an intersection that derivre is given as they are. It tries every combination of their first
/// bytes, which takes exponential time.
const MOST_PLAIN_OPERANDS: usize = 3;

/// llguidance holds this many copies of the expressions while a request runs.
const COPIES: usize = 6;

/// The steps to make or copy one piece of an expression.
const STEPS_PER_PIECE: usize = 32;

/// derivre keeps a text in pieces of about this many bytes.
const BYTES_PER_PIECE: usize = 16;

/// The memory of a suffix automaton and its expressions, for each chunk of its text.
const STEPS_PER_CHUNK: usize = 1000;

/// What decides the cost of an expression's derivatives.
#[derive(Clone, Copy, Default)]
struct Shape {
    /// The pieces that are copied if something is put after the expression.
    pieces: usize,
    /// The most pieces in a derivative of the expression.
    derived_pieces: usize,
    /// The optional parts at the start of the expression.
    head: OptionalRun,
    /// The optional parts at the end of the expression.
    tail: OptionalRun,
    /// The most loops inside each other.
    loops: usize,
    /// The most operands of an intersection in a derivative, not counting the negated ones.
    operands: usize,
    /// What the expression repeats and how often, if it is a repetition.
    repetition: Option<(ExprRef, u32, Option<u32>)>,
}

/// Neighbouring parts of a sequence that can all be empty, so that a byte can belong to any of them.
#[derive(Clone, Copy, Default)]
struct OptionalRun {
    parts: usize,
    derived_pieces: usize,
}

impl OptionalRun {
    fn then(self, next: Self) -> Self {
        Self {
            parts: self.parts + next.parts,
            derived_pieces: self.derived_pieces + next.derived_pieces,
        }
    }

    /// The derivative of each part is copied, and is listed again for each part before it.
    fn derivative_steps(self) -> usize {
        STEPS_PER_PIECE.saturating_mul(self.parts.saturating_pow(2) + self.derived_pieces)
    }
}

impl Shape {
    /// The shape of a character or a text.
    fn plain(pieces: usize) -> Self {
        Self { pieces, derived_pieces: pieces, operands: 1, ..Self::default() }
    }

    /// The shape of one piece that holds `parts`.
    fn around(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut shape = Self::plain(1);
        for part in parts {
            shape.derived_pieces = shape.derived_pieces.max(part.derived_pieces);
            shape.loops = shape.loops.max(part.loops);
            shape.operands = shape.operands.max(part.operands);
            shape.head.parts = shape.head.parts.max(part.head.parts);
        }
        shape
    }
}

/// The terminals of one grammar. Its methods fail when the allowance is used up.
pub(super) struct Terminals<'a> {
    /// llguidance's description of a lexer, which owns the expressions.
    pub(super) spec: LexerSpec,
    allowance: &'a Allowance,
    shapes: HashMap<ExprRef, Shape>,
    /// The classes with characters past ASCII, by their patterns. They are slow to build.
    wide_classes: HashMap<String, ExprRef>,
    /// Some choice. derivre does not export its kinds of expression, so a choice is told by comparing with this one.
    sample_choice: ExprRef,
    /// The size of the expressions that has been paid for.
    paid_bytes: usize,
}

impl<'a> Terminals<'a> {
    pub(super) fn new(allowance: &'a Allowance) -> Result<Self, String> {
        let mut spec = LexerSpec::new().map_err(|error| error.to_string())?;
        let sample_choice = spec.regex_builder.mk_regex("ab|cd").map_err(|it| it.to_string())?;
        Ok(Self {
            spec,
            allowance,
            shapes: HashMap::new(),
            wide_classes: HashMap::new(),
            sample_choice,
            paid_bytes: 0,
        })
    }

    pub(super) fn builder(&self) -> &RegexBuilder {
        &self.spec.regex_builder
    }

    fn shape(&self, terminal: ExprRef) -> Shape {
        self.shapes.get(&terminal).copied().unwrap_or(Shape::plain(1))
    }

    fn build(&mut self, expression: &RegexAst, shape: Shape) -> Result<ExprRef, String> {
        let terminal = self.spec.regex_builder.mk(expression).map_err(|error| error.to_string())?;
        self.register(terminal, shape)
    }

    /// Pays for an expression that has just been built, and records its shape unless it has one.
    fn register(&mut self, terminal: ExprRef, mut shape: Shape) -> Result<ExprRef, String> {
        if self.builder().is_nullable(terminal) && shape.tail.parts == 0 {
            shape.tail = OptionalRun { parts: 1, derived_pieces: shape.derived_pieces };
            shape.head = OptionalRun { parts: shape.head.parts.max(1), ..shape.tail };
        }
        let is_constant = [ExprRef::EMPTY_STRING, ExprRef::NO_MATCH].contains(&terminal);
        if !is_constant && !self.shapes.contains_key(&terminal) {
            self.allowance.record(2 * size_of::<Shape>());
            self.shapes.insert(terminal, shape);
        }
        let bytes = self.builder().exprset().num_bytes();
        self.allowance.spend(COPIES * bytes.saturating_sub(self.paid_bytes))?;
        self.paid_bytes = bytes;
        Ok(terminal)
    }

    /// Matches exactly `bytes`.
    pub(super) fn text(&mut self, bytes: &[u8]) -> Result<ExprRef, String> {
        let shape = Shape::plain(1 + bytes.len() / BYTES_PER_PIECE);
        self.build(&RegexAst::ByteLiteral(bytes.to_vec()), shape)
    }

    /// Matches one byte of a set, in which `byte` is bit `byte % 32` of word `byte / 32`.
    pub(super) fn byte_set(&mut self, words: [u32; 8]) -> Result<ExprRef, String> {
        self.build(&RegexAst::ByteSet(words.to_vec()), Shape::plain(1))
    }

    fn byte_ranges(&mut self, ranges: impl Iterator<Item = (u8, u8)>) -> Result<ExprRef, String> {
        let mut words = [0; 8];
        for byte in ranges.flat_map(|(first, last)| first..=last) {
            words[usize::from(byte / 32)] |= 1 << (byte % 32);
        }
        self.byte_set(words)
    }

    /// Matches one character of `class`.
    pub(super) fn class(&mut self, class: &ClassUnicode) -> Result<ExprRef, String> {
        if class.is_ascii() {
            return self.byte_ranges(class.iter().map(|it| (it.start() as u8, it.end() as u8)));
        }
        let pattern = class_pattern(class);
        if let Some(&known) = self.wide_classes.get(&pattern) {
            return Ok(known);
        }
        // derivre takes a class only as a pattern, and the parser merges each range with all those before it.
        let ranges = class.ranges().len();
        self.allowance.spend(ranges.saturating_mul(100 + ranges / 8))?;
        let terminal = self.build(&RegexAst::Regex(pattern.clone()), Shape::plain(4))?;
        self.wide_classes.insert(pattern, terminal);
        Ok(terminal)
    }

    /// Matches the numbers without a sign that are multiples of `digits` × 10^−`places`.
    pub(super) fn multiples(&mut self, digits: u32, places: u32) -> Result<ExprRef, String> {
        self.build(&RegexAst::MultipleOf(digits, places), Shape::plain(1))
    }

    /// Matches any run of neighbouring `chunks`.
    pub(super) fn substrings(&mut self, chunks: Vec<&str>) -> Result<ExprRef, String> {
        let bytes: usize = chunks.iter().map(|chunk| chunk.len()).sum();
        // The automaton compares and copies a chunk for each edge, and a state can have an edge for every chunk.
        self.allowance.spend(STEPS_PER_CHUNK * chunks.len() + STEPS_PER_PIECE * bytes)?;
        let chunks = chunks.into_iter().filter(|chunk| !chunk.is_empty()).collect();
        let terminal = substring(&mut self.spec.regex_builder, chunks);
        let shape = Shape::plain(1 + bytes / BYTES_PER_PIECE);
        self.register(terminal.map_err(|error| error.to_string())?, shape)
    }

    /// Matches `parts` one after another.
    pub(super) fn sequence(&mut self, parts: &[ExprRef]) -> Result<ExprRef, String> {
        let parts: Vec<ExprRef> =
            parts.iter().copied().filter(|&part| part != ExprRef::EMPTY_STRING).collect();
        let Some((&last, copied)) = parts.split_last() else { return Ok(ExprRef::EMPTY_STRING) };
        if copied.is_empty() {
            return Ok(last);
        }
        let copied_pieces: usize = copied.iter().map(|&part| self.shape(part).pieces).sum();
        self.allowance.spend(STEPS_PER_PIECE.saturating_mul(copied_pieces))?;

        let mut shape = Shape::around(parts.iter().map(|&part| self.shape(part)));
        shape.pieces = copied_pieces + self.shape(last).pieces;
        shape.derived_pieces += copied_pieces;
        let mut head = None;
        let mut run = OptionalRun::default();
        for &part in &parts {
            run = run.then(self.shape(part).head);
            if !self.builder().is_nullable(part) {
                self.allowance.spend(run.derivative_steps())?;
                head.get_or_insert(run);
                run = self.shape(part).tail;
            }
        }
        self.allowance.spend(run.derivative_steps())?;
        shape.head = head.unwrap_or(run);
        shape.tail = run;
        self.build(&RegexAst::Concat(references(&parts)), shape)
    }

    /// Matches any one of `options`.
    pub(super) fn choice(&mut self, options: &[ExprRef]) -> Result<ExprRef, String> {
        if let [only] = *options {
            return Ok(only);
        }
        let mut shape = Shape::around(options.iter().map(|&option| self.shape(option)));
        // derivre moves what the options start with out in front of them.
        let pieces = options.iter().map(|&option| self.shape(option).pieces);
        self.allowance.spend(STEPS_PER_PIECE.saturating_mul(pieces.clone().sum()))?;
        shape.pieces += pieces.min().unwrap_or(0);

        // derivre puts the options of an inner choice beside the others, so those can be duplicates too.
        let expressions = self.builder().exprset();
        let mut flat = Vec::new();
        for option in options {
            let is_choice = expressions.get_tag(*option) == expressions.get_tag(self.sample_choice);
            let inner = if is_choice {
                expressions.get_args(*option)
            } else {
                std::slice::from_ref(option)
            };
            self.allowance.spend(STEPS_PER_PIECE * inner.len())?;
            flat.extend(inner);
        }
        flat.sort_unstable();
        flat.dedup();
        let spelling = |option: ExprRef| expressions.iter_concat_bytes(option);
        flat.sort_by(|&left, &right| spelling(left).cmp(spelling(right)));
        flat.dedup_by(|left, right| spelling(*left).eq(spelling(*right)));
        self.build(&RegexAst::Or(references(&flat)), shape)
    }

    /// Matches `inner` from `fewest` to `most` times. A `most` of `None` is no limit.
    pub(super) fn repeat(
        &mut self,
        inner: ExprRef,
        fewest: u32,
        most: Option<u32>,
    ) -> Result<ExprRef, String> {
        let inner_shape = self.shape(inner);
        if (fewest, most) == (1, Some(1)) {
            return Ok(inner);
        }
        // Any stack of `?`, `*` and `+` means the same as one of them, and that one is much cheaper to match.
        let is_uncounted = |fewest: u32, most| fewest <= 1 && matches!(most, None | Some(1));
        if let Some((innermost, inner_fewest, inner_most)) = inner_shape.repetition
            && is_uncounted(fewest, most)
            && is_uncounted(inner_fewest, inner_most)
        {
            return self.repeat(innermost, fewest * inner_fewest, most.and(inner_most));
        }

        let mut shape = Shape::around([inner_shape]);
        shape.repetition = Some((inner, fewest, most));
        if most.is_none_or(|most| most > 1) {
            shape.loops += 1;
            shape.derived_pieces += 1;
            self.allowance.spend(STEPS_PER_PIECE * shape.derived_pieces)?;
        }
        if shape.loops > DEEPEST_LOOPS {
            return Err(format!("its repetitions nest past the limit of {DEEPEST_LOOPS}"));
        }
        // derivre takes `u32::MAX` to mean that there is no upper limit.
        let most = most.unwrap_or(u32::MAX);
        self.build(&RegexAst::Repeat(RegexAst::ExprRef(inner).into(), fewest, most), shape)
    }

    /// Matches what `inner` does not.
    pub(super) fn negation(&mut self, inner: ExprRef) -> Result<ExprRef, String> {
        let shape = Shape { operands: 0, ..Shape::around([self.shape(inner)]) };
        self.build(&RegexAst::Not(RegexAst::ExprRef(inner).into()), shape)
    }

    /// Matches what all of `operands` match.
    pub(super) fn intersection(&mut self, operands: &[ExprRef]) -> Result<ExprRef, String> {
        let mut shape = Shape::around(operands.iter().map(|&operand| self.shape(operand)));
        shape.operands = operands.iter().map(|&operand| self.shape(operand).operands).sum();
        if shape.operands <= MOST_PLAIN_OPERANDS {
            let expressions = self.builder().exprset();
            let copied: usize = operands.iter().map(|&it| expressions.get_args(it).len()).sum();
            self.allowance.spend(STEPS_PER_PIECE * copied)?;
            return self.build(&RegexAst::And(references(operands)), shape);
        }
        // Under a negation derivre splits the bytes into disjoint sets, of which there are at most 256.
        let negated: Vec<ExprRef> =
            operands.iter().map(|&operand| self.negation(operand)).collect::<Result<_, _>>()?;
        let any_fails = self.choice(&negated)?;
        self.negation(any_fails)
    }

    /// Matches the texts that a regular expression matches as a whole.
    pub(super) fn regex(&mut self, expression: &Hir) -> Result<ExprRef, String> {
        self.part_of_regex(expression, true, true)
    }

    /// Builds one part of a regular expression. An anchor is allowed where it holds anyway, as the flags say.
    fn part_of_regex(
        &mut self,
        expression: &Hir,
        is_at_start: bool,
        is_at_end: bool,
    ) -> Result<ExprRef, String> {
        match expression.kind() {
            HirKind::Empty => Ok(ExprRef::EMPTY_STRING),
            HirKind::Look(Look::Start) if is_at_start => Ok(ExprRef::EMPTY_STRING),
            HirKind::Look(Look::End) if is_at_end => Ok(ExprRef::EMPTY_STRING),
            HirKind::Look(_) => Err(
                "a regex cannot name the edge of a word or a line, or have an anchor in its middle"
                    .into(),
            ),
            HirKind::Literal(text) => self.text(&text.0),
            HirKind::Class(Class::Unicode(class)) => self.class(class),
            HirKind::Class(Class::Bytes(class)) => {
                self.byte_ranges(class.iter().map(|range| (range.start(), range.end())))
            }
            HirKind::Capture(group) => self.part_of_regex(&group.sub, is_at_start, is_at_end),
            HirKind::Repetition(repeat) => {
                let inner = self.part_of_regex(&repeat.sub, false, false)?;
                self.repeat(inner, repeat.min, repeat.max)
            }
            HirKind::Alternation(options) => {
                let mut built = Vec::new();
                for option in options {
                    built.push(self.part_of_regex(option, is_at_start, is_at_end)?);
                }
                self.choice(&built)
            }
            HirKind::Concat(parts) => {
                let is_anchor = |part: &&Hir| matches!(part.kind(), HirKind::Look(_));
                let leading_anchors = parts.iter().take_while(is_anchor).count();
                let trailing_anchors = parts.iter().rev().take_while(is_anchor).count();
                let mut built = Vec::new();
                for (at, part) in parts.iter().enumerate() {
                    let is_first = is_at_start && at <= leading_anchors;
                    let is_last = is_at_end && at + 1 + trailing_anchors >= parts.len();
                    built.push(self.part_of_regex(part, is_first, is_last)?);
                }
                self.sequence(&built)
            }
        }
    }
}

fn references(terminals: &[ExprRef]) -> Vec<RegexAst> {
    terminals.iter().map(|&terminal| RegexAst::ExprRef(terminal)).collect()
}
