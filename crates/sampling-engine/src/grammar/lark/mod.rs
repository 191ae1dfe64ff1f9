//! Compiling llguidance's form of Lark to the rules and the lexer that its parser runs.
//!
//! Every kind of grammar but a regex and a list of choices is first written in Lark. llguidance's own compiler of Lark
//! is not used. It cannot be stopped before it has done its work, it panics on some valid terminals, and it takes a
//! backtrace at every level of an error's way out.
//!
//! - `scanner` and `reader` turn a text into a `syntax` tree, with `parameters` for parametric rules and `imports` for
//!   `%import`.
//! - `expressions` builds a tree's terminals, and `lowering` builds its rules out of `symbols`.

mod expressions;
mod imports;
mod lowering;
mod parameters;
mod reader;
mod scanner;
mod symbols;
mod syntax;

pub(super) use expressions::TerminalScope;
pub(super) use lowering::Lowering;
pub(super) use reader::read;
pub(super) use symbols::Lowered;
pub(super) use syntax::{Author, Document, Term};
