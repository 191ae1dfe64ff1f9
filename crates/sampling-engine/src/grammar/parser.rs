//! From a vocabulary and a grammar to one of llguidance's parsers.

use std::fmt::Display;
use std::sync::Arc;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Logger, ParserFactory, TokenParser};
use sampling_params::Grammar;
use serde_json::Value;

use super::{Budget, weight};
use crate::vocabulary::TokenTable;

/// The deepest token that llguidance's trie can hold.
const LONGEST_TOKEN: usize = 1024;

/// Messages quote the grammar, which can be huge.
const LONGEST_MESSAGE: usize = 1000;

/// llguidance wants one end token, and requests differ in theirs. So it gets an id of its own, just
/// past the vocabulary, whose bit in a mask stands for the request's stop tokens.
pub(super) fn factory(table: &TokenTable, vocab_size: usize) -> Result<ParserFactory, String> {
    const MARKER: u8 = TokTrie::SPECIAL_TOKEN_MARKER;
    let word = |id: u32| match table.bytes_of(id) {
        bytes if bytes.len() > LONGEST_TOKEN || bytes.contains(&MARKER) => Vec::new(),
        bytes if table.is_special(id) => [&[MARKER], bytes].concat(),
        bytes => bytes.to_vec(),
    };
    let end = vocab_size as u32;
    let words: Vec<Vec<u8>> =
        (0..end).map(word).chain([[&[MARKER][..], b"<|end of grammar|>"].concat()]).collect();
    // This environment forces no tokenisation, so a mask allows every way to spell the output.
    let tokens: TokEnv =
        Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(end + 1, end), &words)));
    let mut factory = ParserFactory::new_simple(&tokens).map_err(message)?;
    factory.quiet();
    Ok(factory)
}

/// About what a compiled grammar holds for each symbol of its rules.
const SYMBOL_BYTES: usize = 200;

/// And for each byte of its text, as measured with long lists of choices.
const TEXT_BYTE_BYTES: usize = 16;

/// The parser in its first state, and about how many bytes it holds.
pub(super) fn compile(
    factory: &ParserFactory,
    grammar: &Grammar,
    budget: &Budget,
) -> Result<(TokenParser, usize), String> {
    let text_bytes = TEXT_BYTE_BYTES * grammar.bytes();
    let has_rules = matches!(grammar, Grammar::Json(_) | Grammar::Lark(_));
    let grammar = match grammar {
        Grammar::Json(schema) => TopLevelGrammar::from_json_schema(
            serde_json::from_str(schema.as_str()).map_err(message)?,
        ),
        Grammar::Regex(regex) => TopLevelGrammar::from_regex(regex),
        Grammar::Choice(texts) => {
            let quoted: Vec<String> =
                texts.iter().map(|text| Value::from(text.as_str()).to_string()).collect();
            // As one terminal, a long list is one automaton and not a rule for each text.
            TopLevelGrammar::from_lark(format!("start: CHOICE\nCHOICE: {}", quoted.join(" | ")))
        }
        Grammar::Lark(lark) => TopLevelGrammar::from_lark(lark.clone()),
    };
    let limits = ParserLimits {
        max_grammar_size: budget.symbols,
        max_items_in_row: budget.row_items,
        step_max_items: budget.mask_items,
        step_lexer_fuel: budget.mask_fuel,
        // A lexer that has grown too large is replaced instead.
        max_lexer_states: usize::MAX,
        verbose_errors: false,
        ..ParserLimits::default()
    };
    let (grammar, mut symbols) = (GrammarInit::Serialized(grammar), 0);
    if has_rules {
        // Making a parser already builds a row, so the rules are weighed before that.
        let (tokens, logger) = (Some(factory.tok_env().clone()), &mut Logger::new(0, 0));
        let rules = grammar
            .clone()
            .to_cgrammar(tokens, logger, limits.clone(), Vec::new())
            .map_err(message)?;
        symbols = weight::check(&rules, budget)?;
    }
    let parser =
        factory.create_parser_from_init_ext(grammar, Logger::new(0, 0), Default::default(), limits);
    let mut parser = parser.map_err(message)?;
    parser.start_without_prompt();
    // The lexer's expressions are there twice: as they were written, and as they are run.
    let bytes = 2 * parser.parser.lexer_stats().num_bytes + SYMBOL_BYTES * symbols + text_bytes;
    Ok((parser, bytes))
}

/// Without the dumps of its state that llguidance appends.
pub(super) fn message(error: impl Display) -> String {
    let text = format!("{error:#}");
    let end =
        ["\n<non-verbose/>", "\n<backtrace>"].into_iter().filter_map(|dump| text.find(dump)).min();
    text[..end.unwrap_or(text.len())].trim_end().chars().take(LONGEST_MESSAGE).collect()
}
