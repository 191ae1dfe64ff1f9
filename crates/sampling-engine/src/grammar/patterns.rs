//! Parsing a regular expression, after counting what that will cost.
//!
//! A pattern's length says little about its cost. The two bytes of `\w` become 800 ranges of characters, and ignoring
//! the case of a class takes a step for each of its characters, of which there can be a million. So the pattern is
//! first parsed to its syntax tree, which is in proportion to its length, and the tree is priced before it is translated.

use std::collections::HashMap;

use regex_syntax::ast::{self, Ast, ClassSetBinaryOp, ClassSetItem, Flag, Flags, Span, Visitor};
use regex_syntax::hir::translate::TranslatorBuilder;
use regex_syntax::hir::{Class, Hir, HirKind};

use super::allowance::Allowance;

/// The most memory that a pattern's two trees hold for each of its bytes, apart from the ranges of its classes.
const TREE_BYTES_PER_BYTE: usize = 250;

/// The steps to parse one byte of a pattern.
const STEPS_PER_BYTE: usize = 16;

/// The memory of one range of characters in a class, with the spare room of its list.
const STEPS_PER_RANGE: usize = 16;

/// The most ranges that ignoring case adds to a class, which is about the number of letters that have another case.
const MOST_FOLDED_RANGES: usize = 3000;

/// What a pattern is matched against.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Alphabet {
    Characters,
    /// Any bytes, whether or not they are UTF-8.
    Bytes,
}

/// Parses a pattern in the syntax of Rust's `regex` crate. The call fails if it is invalid or past `allowance`.
pub(super) fn parse(
    pattern: &str,
    alphabet: Alphabet,
    allowance: &Allowance,
) -> Result<Hir, String> {
    let invalid = |fault: &dyn std::fmt::Display, span: &Span| {
        format!("{fault}, at byte {} of the regex {pattern:.80}", span.start.offset)
    };
    let tree_bytes = TREE_BYTES_PER_BYTE * pattern.len();
    allowance.spend(STEPS_PER_BYTE * pattern.len())?;
    allowance.check_room_for(tree_bytes)?;
    let tree = ast::parse::Parser::new().parse(pattern);
    let tree = tree.map_err(|error| invalid(error.kind(), error.span()))?;

    ast::visit(&tree, Pricing::new(pattern, allowance))?;
    allowance.check_room_for(tree_bytes)?;

    let is_unicode = alphabet == Alphabet::Characters;
    let mut translator = TranslatorBuilder::new().unicode(is_unicode).utf8(is_unicode).build();
    translator.translate(pattern, &tree).map_err(|error| invalid(error.kind(), error.span()))
}

/// An upper bound on the size of a class.
#[derive(Clone, Copy, Default)]
struct ClassSize {
    ranges: usize,
    characters: usize,
}

impl ClassSize {
    const ALL_CHARACTERS: usize = char::MAX as usize;

    fn of_range(characters: usize) -> Self {
        Self { ranges: 1, characters }
    }
}

/// Walks a syntax tree, and spends what translating its classes will cost.
struct Pricing<'a> {
    pattern: &'a str,
    allowance: &'a Allowance,
    /// Whether the flag `i` has been seen. Its scope is not followed, which can only raise the price.
    ignores_case: bool,
    /// The size so far of each class in square brackets that is open, outermost first.
    open_classes: Vec<ClassSize>,
    /// The ranges of all the classes so far.
    total_ranges: usize,
    /// The value of `total_ranges` at the start of each alternation that is open.
    open_alternations: Vec<usize>,
    /// The size of each class such as `\w` or `\p{L}`, by its text.
    named_classes: HashMap<&'a str, ClassSize>,
}

impl<'a> Pricing<'a> {
    fn new(pattern: &'a str, allowance: &'a Allowance) -> Self {
        Self {
            pattern,
            allowance,
            ignores_case: false,
            open_classes: Vec::new(),
            total_ranges: 0,
            open_alternations: Vec::new(),
            named_classes: HashMap::new(),
        }
    }

    fn read_flags(&mut self, flags: Option<&Flags>) {
        let state = flags.and_then(|flags| flags.flag_state(Flag::CaseInsensitive));
        self.ignores_case |= state == Some(true);
    }

    /// Looks up the size of the named class at `span`. An unknown name is left for the translator to report.
    fn named_class(&mut self, span: &Span) -> ClassSize {
        let text = &self.pattern[span.start.offset..span.end.offset];
        *self.named_classes.entry(text).or_insert_with(|| {
            match regex_syntax::parse(text).map(Hir::into_kind) {
                Ok(HirKind::Class(Class::Unicode(class))) => ClassSize {
                    ranges: class.ranges().len(),
                    characters: class.iter().map(|range| range.len()).sum(),
                },
                _ => ClassSize { ranges: 1000, characters: ClassSize::ALL_CHARACTERS },
            }
        })
    }

    /// Prices a class such as `\p{L}`, whose case is folded before it is negated.
    fn add_unicode_class(&mut self, class: &ast::ClassUnicode) -> Result<(), String> {
        let size = self.named_class(&class.span);
        self.fold_case(if class.is_negated() { negated(size) } else { size })?;
        self.add(size)
    }

    /// Prices the adding of the other case of each character in a class, if the pattern ignores case.
    fn fold_case(&mut self, size: ClassSize) -> Result<(), String> {
        if !self.ignores_case {
            return Ok(());
        }
        let characters = size.characters.min(ClassSize::ALL_CHARACTERS);
        self.allowance.spend(characters + STEPS_PER_RANGE * characters.min(MOST_FOLDED_RANGES))
    }

    /// Prices a finished class. Inside square brackets, it is merged with all the ranges before it.
    fn add(&mut self, size: ClassSize) -> Result<(), String> {
        self.total_ranges += size.ranges;
        let mut merging_steps = 0;
        if let Some(outer) = self.open_classes.last_mut() {
            outer.ranges += size.ranges;
            outer.characters = outer.characters.saturating_add(size.characters);
            merging_steps = outer.ranges;
        }
        self.allowance.spend(STEPS_PER_RANGE * size.ranges + merging_steps)
    }

    fn close_class(&mut self, is_negated: bool) -> Result<(), String> {
        let size = self.open_classes.pop().unwrap_or_default();
        self.fold_case(size)?;
        self.add(if is_negated { negated(size) } else { size })
    }
}

fn negated(size: ClassSize) -> ClassSize {
    ClassSize { ranges: size.ranges + 1, characters: ClassSize::ALL_CHARACTERS }
}

impl Visitor for Pricing<'_> {
    type Output = ();
    type Err = String;

    fn finish(self) -> Result<(), String> {
        Ok(())
    }

    fn visit_pre(&mut self, node: &Ast) -> Result<(), String> {
        match node {
            Ast::Flags(setting) => self.read_flags(Some(&setting.flags)),
            Ast::Group(group) => self.read_flags(group.flags()),
            Ast::ClassBracketed(_) => self.open_classes.push(ClassSize::default()),
            Ast::Alternation(_) => self.open_alternations.push(self.total_ranges),
            _ => {}
        }
        Ok(())
    }

    fn visit_post(&mut self, node: &Ast) -> Result<(), String> {
        match node {
            Ast::ClassBracketed(class) => self.close_class(class.negated),
            Ast::ClassUnicode(class) => self.add_unicode_class(class),
            Ast::ClassPerl(class) => {
                let size = self.named_class(&class.span);
                self.add(size)
            }
            Ast::Alternation(alternation) => {
                // Alternatives that are classes are merged into one, each with all those before it.
                let ranges = self.total_ranges - self.open_alternations.pop().unwrap_or(0);
                let may_be_class = |option: &&Ast| !matches!(option, Ast::Concat(parts) if parts.asts.iter().filter(|part| is_one_character(part)).count() > 1);
                let classes = alternation.asts.iter().take_while(may_be_class).count();
                let folded_letters = if self.ignores_case { 2 * classes } else { 0 };
                self.allowance.spend(classes.saturating_mul(ranges + folded_letters) / 2)
            }
            _ => Ok(()),
        }
    }

    fn visit_class_set_item_pre(&mut self, item: &ClassSetItem) -> Result<(), String> {
        if matches!(item, ClassSetItem::Bracketed(_)) {
            self.open_classes.push(ClassSize::default());
        }
        Ok(())
    }

    fn visit_class_set_item_post(&mut self, item: &ClassSetItem) -> Result<(), String> {
        match item {
            ClassSetItem::Empty(_) | ClassSetItem::Union(_) => Ok(()),
            ClassSetItem::Literal(_) => self.add(ClassSize::of_range(1)),
            ClassSetItem::Range(range) => {
                self.add(ClassSize::of_range(range.end.c as usize - range.start.c as usize + 1))
            }
            ClassSetItem::Ascii(class) => {
                let size = ClassSize { ranges: 4, characters: 128 };
                self.add(if class.negated { negated(size) } else { size })
            }
            ClassSetItem::Unicode(class) => self.add_unicode_class(class),
            ClassSetItem::Perl(class) => {
                let size = self.named_class(&class.span);
                self.add(size)
            }
            ClassSetItem::Bracketed(class) => self.close_class(class.negated),
        }
    }

    fn visit_class_set_binary_op_post(&mut self, _: &ClassSetBinaryOp) -> Result<(), String> {
        // An operator such as `&&` folds the case of both its sides, and passes over all their ranges.
        let size = self.open_classes.last().copied().unwrap_or_default();
        self.fold_case(size)?;
        self.allowance.spend(STEPS_PER_RANGE * size.ranges)
    }
}

fn is_one_character(node: &Ast) -> bool {
    matches!(node, Ast::Literal(_) | Ast::ClassBracketed(_) | Ast::ClassPerl(_) | Ast::Dot(_))
}
