//! Compiling a request's grammar to one of llguidance's parsers.

use std::fmt::Display;
use std::sync::{Arc, Mutex};

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::{Logger, TokenParser};
use sampling_params::Grammar;

use super::index::Index;
use super::literals::quoted;
use super::rules::{gbnf, tags};
use super::{Budget, Source, SourceKind, depth, values, weight};
use crate::tools::offer::read_tools;
use crate::vocabulary::TokenTable;

/// The most characters kept of one of llguidance's messages. A message quotes the grammar, which
/// can be huge.
const LONGEST_MESSAGE: usize = 1000;

/// About how many bytes a compiled grammar holds for each symbol of its rules.
const BYTES_PER_SYMBOL: usize = 200;

/// About how many bytes a compiled grammar holds for each byte of its text, as measured with long
/// lists of choices.
const BYTES_PER_TEXT_BYTE: usize = 16;

/// A grammar that is ready to run.
pub(super) struct CompiledGrammar {
    /// A parser that has taken no token. Requests copy it, and never advance it.
    pub(super) parser: Arc<Mutex<TokenParser>>,
    /// An estimate of the memory that the parser holds.
    pub(super) bytes: usize,
}

/// Compiles `source`, or says why it is invalid or past `budget`.
pub(super) fn compile(
    index: &Index,
    source: &Source,
    budget: &Budget,
) -> Result<CompiledGrammar, String> {
    let translated = GrammarInit::Serialized(translate(source, &index.table, budget)?);
    let limits = parser_limits(budget);

    // Making a parser already builds its first row. Unless that row is known to be small, the rules
    // are compiled a second time, to weigh them before that.
    if !has_small_first_row(source) {
        let tokens = Some(index.factory.tok_env().clone());
        let rules = translated
            .clone()
            .to_cgrammar(tokens, &mut silent_logger(), limits.clone(), Vec::new())
            .map_err(short_message)?;
        weight::check(&rules, budget)?;
    }
    let mut parser = index
        .factory
        .create_parser_from_init_ext(translated, silent_logger(), Default::default(), limits)
        .map_err(short_message)?;
    let symbols = weight::check(parser.parser.grammar(), budget)?;
    parser.start_without_prompt();

    // The lexer holds its expressions twice: as they were written, and as they are run.
    let lexer_bytes = 2 * parser.parser.lexer_stats().num_bytes;
    let bytes = lexer_bytes + BYTES_PER_SYMBOL * symbols + BYTES_PER_TEXT_BYTE * source.bytes();
    Ok(CompiledGrammar { parser: Arc::new(Mutex::new(parser)), bytes })
}

/// A regular expression or a list of choices is a single terminal, and the arguments of tools start
/// with one digit of a selector.
fn has_small_first_row(source: &Source) -> bool {
    matches!(
        source.kind,
        SourceKind::Answer { grammar: Grammar::Regex(_) | Grammar::Choice(_), .. }
            | SourceKind::Arguments { .. }
    )
}

/// Puts a grammar of any kind into a form that llguidance reads.
fn translate(
    source: &Source,
    table: &TokenTable,
    budget: &Budget,
) -> Result<TopLevelGrammar, String> {
    let (grammar, takes_leading_space) = match &source.kind {
        SourceKind::Answer { grammar, takes_leading_space } => (grammar, *takes_leading_space),
        SourceKind::Arguments { tools, notation } => {
            let tools = read_tools(tools.as_str(), source.closes_objects, &mut Vec::new())
                .map_err(short_message)?;
            return checked_for_depth(values::arguments_to_lark(&tools, notation, table, budget)?);
        }
    };
    match grammar {
        Grammar::Json(schema) => checked_for_depth(values::json_to_lark(
            schema.as_str(),
            source.closes_objects,
            takes_leading_space,
            table,
            budget,
        )?),
        Grammar::Regex(regex) => Ok(TopLevelGrammar::from_regex(regex)),
        Grammar::Choice(texts) => {
            let quoted: Vec<String> = texts.iter().map(|text| quoted(text)).collect();
            // As one terminal, a long list is one automaton and not a rule for each text.
            let lark = format!("start: CHOICE\nCHOICE: {}", quoted.join(" | "));
            Ok(TopLevelGrammar::from_lark(lark))
        }
        Grammar::Rules(text) => translate_rules(text, table),
        Grammar::Tags(json) => {
            checked_for_depth(tags::to_lark(json, source.closes_objects, table)?)
        }
    }
}

/// Wraps the Lark that has been written for some schemas, unless it is too deep.
fn checked_for_depth(lark: String) -> Result<TopLevelGrammar, String> {
    depth::check_written_lark(&lark)?;
    Ok(TopLevelGrammar::from_lark(lark))
}

/// Translates the `grammar` parameter, which is GBNF, Lark, or llguidance's JSON list of grammars.
fn translate_rules(text: &str, table: &TokenTable) -> Result<TopLevelGrammar, String> {
    if gbnf::is_gbnf(text) {
        return Ok(TopLevelGrammar::from_lark(gbnf::to_lark(text, table)?));
    }
    let list = TopLevelGrammar::from_lark_or_grammar_list(text).map_err(short_message)?;
    for grammar in &list.grammars {
        if let Some(lark) = &grammar.lark_grammar {
            depth::check_lark(lark)?;
        }
    }
    Ok(list)
}

/// The parts of a budget that llguidance enforces itself.
fn parser_limits(budget: &Budget) -> ParserLimits {
    ParserLimits {
        max_grammar_size: budget.symbols,
        max_items_in_row: budget.row_items,
        step_max_items: budget.mask_items,
        step_lexer_fuel: budget.mask_fuel,
        // The states need no limit, because a matcher replaces a lexer that has grown too large.
        max_lexer_states: usize::MAX,
        verbose_errors: false,
        ..ParserLimits::default()
    }
}

fn silent_logger() -> Logger {
    Logger::new(0, 0)
}

/// Returns the text of an error, without the dumps of its state that llguidance appends, and cut
/// to [`LONGEST_MESSAGE`] characters.
pub(super) fn short_message(error: impl Display) -> String {
    const DUMP_STARTS: [&str; 2] = ["\n<non-verbose/>", "\n<backtrace>"];
    let text = format!("{error:#}");
    let first_dump = DUMP_STARTS.into_iter().filter_map(|start| text.find(start)).min();
    let message = text[..first_dump.unwrap_or(text.len())].trim_end();
    message.chars().take(LONGEST_MESSAGE).collect()
}
