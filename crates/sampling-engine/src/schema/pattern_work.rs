//! Estimating the work that a regular expression will take, before it is parsed, compiled or run.

use regex_syntax::hir::{Class, Hir, HirKind};

/// The work of parsing one byte of a pattern, which can become a node of its tree.
const WORK_PER_BYTE: usize = 12;
/// The work of looking up a class such as `\p{L}`, which can have hundreds of ranges.
const UNICODE_CLASS_WORK: usize = 1000;
/// The work of making a wide class ignore case, which visits each of its characters.
const FOLDING_WORK: usize = 20_000;
/// The work of compiling one state of an automaton, which is built forwards and backwards.
const WORK_PER_STATE: usize = 8;

/// Returns the work of parsing `pattern`. It goes by the text alone, and so errs on the high side.
pub(super) fn of_parsing(pattern: &str) -> usize {
    let unicode_classes = pattern.matches(r"\p").count() + pattern.matches(r"\P").count();
    let mut work = WORK_PER_BYTE * pattern.len() + UNICODE_CLASS_WORK * unicode_classes;
    if ignores_case(pattern) && may_have_wide_class(pattern) {
        let classes = unicode_classes + pattern.matches(['[', '&', '~']).count();
        let negated_classes = pattern.matches(r"\W").count() + pattern.matches(r"\D").count();
        work += FOLDING_WORK * (classes + negated_classes + pattern.matches("--").count());
    }
    work
}

fn ignores_case(pattern: &str) -> bool {
    pattern.split("(?").skip(1).any(|group| {
        let mut flags = group.chars().take_while(char::is_ascii_alphabetic);
        flags.any(|flag| flag == 'i')
    })
}

fn may_have_wide_class(pattern: &str) -> bool {
    const SIGNS: [&str; 10] = [r"\p", r"\P", r"\x", r"\u", r"\U", r"\S", r"\W", r"\D", "[^", ":^"];
    !pattern.is_ascii() || SIGNS.iter().any(|sign| pattern.contains(sign))
}

/// The size of an expression once its counted repetitions are written out.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Size {
    /// The characters and classes, each of which a search may have to follow at once.
    places: usize,
    /// The states of its automaton over bytes.
    states: usize,
}

impl Size {
    pub(super) fn of(expression: &Hir) -> Self {
        match expression.kind() {
            HirKind::Literal(text) => Self { places: text.0.len(), states: text.0.len() },
            HirKind::Class(Class::Unicode(class)) => {
                // A range beyond ASCII becomes several sequences of bytes.
                let wide = class.iter().filter(|range| !range.end().is_ascii()).count();
                Self { places: 1, states: if wide == 0 { 1 } else { 8 + 2 * wide } }
            }
            HirKind::Repetition(repeat) => {
                let copies = repeat.max.unwrap_or(repeat.min).max(1) as usize;
                let Self { places, states } = Self::of(&repeat.sub);
                Self {
                    places: places.saturating_mul(copies),
                    states: states.saturating_add(1).saturating_mul(copies),
                }
            }
            other => other.subs().iter().map(Self::of).fold(Self::ONE, Self::plus),
        }
    }

    const ONE: Self = Self { places: 1, states: 1 };

    fn plus(self, other: Self) -> Self {
        Self {
            places: self.places.saturating_add(other.places),
            states: self.states.saturating_add(other.states),
        }
    }

    pub(super) fn work_of_compiling(self) -> usize {
        const LEAST_WORK: usize = 500;
        self.states.saturating_mul(WORK_PER_STATE).saturating_add(LEAST_WORK)
    }

    /// Returns the comparisons of the slowest search through `text`.
    pub(super) fn comparisons_in(self, text: &str) -> usize {
        self.places.saturating_mul(text.len() + 1)
    }
}
