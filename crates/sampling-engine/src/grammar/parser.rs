//! Compiling a request's grammar to one of llguidance's parsers.

use std::fmt::Display;
use std::sync::{Arc, Mutex};

use llguidance::api::{GrammarInit, ParserLimits};
use llguidance::earley::lexerspec::{LexemeIdx, LexerSpec};
use llguidance::{Logger, TokenParser};
use sampling_params::Grammar;

use super::allowance::Allowance;
use super::index::Index;
use super::lark::{Author, Lowered, Lowering};
use super::patterns::{self, Alphabet};
use super::rules::{gbnf, tags};
use super::walk::Visit;
use super::weight::Weight;
use super::work::RowPrice;
use super::{Budget, Source, SourceKind, values, weight};
use crate::tools::offer::read_tools;

/// llguidance tries the whole vocabulary in advance on each terminal whose weight is above this.
const HEAVY_TERMINAL: u32 = 1000;

/// With more heavy terminals than this, that work is left to the masks that need it.
const MOST_PREPARED_TERMINALS: usize = 16;

/// The heavy terminals get one in this many of the steps of [`Budget::compile_fuel`]. Preparing them makes many states
/// of the lexer, so each of those steps holds more memory than any other.
const PREPARING_SHARE: u64 = 3;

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
    /// Whether the grammar has a range of ids that covers the index's tokens for single bytes.
    pub(super) takes_bytes_as_tokens: bool,
    /// The memory of each state of the lexer that llguidance leaves out of its own estimate.
    pub(super) unlisted_state_bytes: usize,
    pub(super) row_price: RowPrice,
}

/// Compiles `source`, or says why it is invalid or past `budget`.
pub(super) fn compile(
    index: &Index,
    source: &Source,
    budget: &Budget,
) -> Result<CompiledGrammar, String> {
    let Lowered { mut rules, lexer } = lower(index, source, &Allowance::new(budget.compile_steps))?;
    let mut limits = parser_limits(budget);

    // Making a parser already builds its first row. Unless that row is known to be small, the rules
    // are compiled a second time, to weigh them before that.
    if !has_small_first_row(source) {
        rules = rules.optimize();
        weight::check(&rules.compile(lexer.clone(), &limits).map_err(short_message)?, budget)?;
    }
    let Rehearsal { heavy_count, building_fuel } = rehearse_lexer(&lexer, &limits)?;
    limits.precompute_large_lexemes = heavy_count <= MOST_PREPARED_TERMINALS;
    // llguidance gives the heavy terminals whatever fuel is left after it has built the lexer.
    let preparing_fuel = budget.compile_fuel / PREPARING_SHARE;
    limits.initial_lexer_fuel = building_fuel + preparing_fuel;
    let takes_bytes_as_tokens =
        lexer.lexemes.iter().any(|lexeme| lexeme.contains_token(index.byte_token(0)));
    // Each state has a bit for every terminal, and a record of the latest walk through it.
    let unlisted_state_bytes = lexer.lexemes.len() / 8 + size_of::<Visit>();

    let grammar = GrammarInit::Internal(rules, lexer);
    let mut parser = index
        .factory
        .create_parser_from_init_ext(grammar, Logger::new(0, 0), Default::default(), limits)
        .map_err(|error| match short_message(error) {
            message if message.starts_with("lexer precomputation") => past_fuel(preparing_fuel),
            message => message,
        })?;
    let Weight { symbols, completion_steps } = weight::check(parser.parser.grammar(), budget)?;
    // A value's brackets fix where it starts, so a row completes each rule of a schema only once. That keeps a row
    // cheap that is wide only because an object has hundreds of optional properties.
    let row_price = match source.kind {
        SourceKind::Answer { grammar: Grammar::Json(_), .. } | SourceKind::Arguments { .. } => {
            RowPrice { most_repeated_work: completion_steps }
        }
        SourceKind::Answer { .. } => RowPrice::OF_ANY_GRAMMAR,
    };
    parser.start_without_prompt();

    // The lexer holds its expressions twice: as they were written, and as they are run.
    let lexer_bytes = 2 * parser.parser.lexer_stats().num_bytes;
    let bytes = lexer_bytes + BYTES_PER_SYMBOL * symbols + BYTES_PER_TEXT_BYTE * source.bytes();
    Ok(CompiledGrammar {
        parser: Arc::new(Mutex::new(parser)),
        bytes,
        takes_bytes_as_tokens,
        unlisted_state_bytes,
        row_price,
    })
}

/// What building a lexer has shown.
struct Rehearsal {
    /// The number of terminals whose weight is above [`HEAVY_TERMINAL`].
    heavy_count: usize,
    /// The fuel to build the lexer, before any byte is tried.
    building_fuel: u64,
}

/// The error for terminals that need more than `fuel` to compile.
fn past_fuel(fuel: u64) -> String {
    format!(
        "it is too complex: compiling its terminals takes more than the limit of {fuel} steps of its lexer"
    )
}

/// Builds the lexer, and tries every byte as the start of every terminal.
///
/// llguidance does the same when it makes a parser, but with no limit on its fuel. That can take exponential time and
/// memory, so it is first shown here to fit the limit.
fn rehearse_lexer(lexer: &LexerSpec, limits: &ParserLimits) -> Result<Rehearsal, String> {
    let fuel = limits.initial_lexer_fuel;
    let mut left = limits.clone();
    let mut automaton = lexer.to_regex_vec(&mut left).map_err(|_| past_fuel(fuel))?;
    automaton.set_fuel(left.initial_lexer_fuel);
    let start = automaton.initial_state(&lexer.all_lexemes());
    for byte in 0..=u8::MAX {
        automaton.transition(start, byte);
        if automaton.has_error() {
            return Err(past_fuel(fuel));
        }
    }
    let is_heavy =
        |&number: &usize| automaton.lexeme_weight(LexemeIdx::new(number)) > HEAVY_TERMINAL;
    Ok(Rehearsal {
        heavy_count: (0..lexer.lexemes.len()).filter(is_heavy).count(),
        building_fuel: fuel - left.initial_lexer_fuel,
    })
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

/// Puts a grammar of any kind into llguidance's own form.
fn lower(index: &Index, source: &Source, allowance: &Allowance) -> Result<Lowered, String> {
    let table = &index.table;
    let lowering = Lowering::new(index, allowance, source.bytes())?;
    let (grammar, takes_leading_space) = match &source.kind {
        SourceKind::Answer { grammar, takes_leading_space } => (grammar, *takes_leading_space),
        SourceKind::Arguments { tools, notation } => {
            let tools = read_tools(tools.as_str(), source.closes_objects, &mut Vec::new())
                .map_err(short_message)?;
            let lark = values::arguments_to_lark(&tools, notation, table, allowance)?;
            drop(tools);
            return lowering.lark(&lark, Author::Library);
        }
    };
    let written = match grammar {
        Grammar::Json(schema) => values::json_to_lark(
            schema.as_str(),
            source.closes_objects,
            takes_leading_space,
            table,
            allowance,
        )?,
        Grammar::Tags(json) => tags::to_lark(json, source.closes_objects, table, allowance)?,
        Grammar::Rules(text) if gbnf::is_gbnf(text) => gbnf::to_lark(text, table, allowance)?,
        Grammar::Rules(text) if text.trim_start().starts_with('{') => return lowering.list(text),
        Grammar::Rules(text) => return lowering.lark(text, Author::Request),
        Grammar::Regex(regex) => {
            let expression = patterns::parse(regex, Alphabet::Characters, allowance)?;
            return lowering.one_terminal(move |terminals| terminals.regex(&expression));
        }
        // As one terminal, a long list is one automaton and not a rule for each text.
        Grammar::Choice(texts) => {
            return lowering.one_terminal(|terminals| {
                let options = texts.iter().map(|text| terminals.text(text.as_bytes()));
                let options: Vec<_> = options.collect::<Result<_, _>>()?;
                terminals.choice(&options)
            });
        }
    };
    lowering.lark(&written, Author::Library)
}

/// The parts of a budget that llguidance enforces itself.
fn parser_limits(budget: &Budget) -> ParserLimits {
    ParserLimits {
        initial_lexer_fuel: budget.compile_fuel,
        max_items_in_row: budget.row_items,
        step_max_items: budget.mask_items,
        step_lexer_fuel: budget.mask_fuel,
        // The states need no limit, because a matcher replaces a lexer that has grown too large.
        max_lexer_states: usize::MAX,
        verbose_errors: false,
        ..ParserLimits::default()
    }
}

/// Returns the text of an error, without the dumps of its state that llguidance appends, and cut
/// to [`LONGEST_MESSAGE`] characters.
pub(super) fn short_message(error: impl Display) -> String {
    const DUMP_STARTS: [&str; 2] = ["\n<non-verbose/>", "\n<backtrace>"];
    let text = format!("{error:#}");
    let first_dump = DUMP_STARTS.into_iter().filter_map(|start| text.find(start)).min();
    let message = text[..first_dump.unwrap_or(text.len())].trim_end();
    let mut message: String = message.chars().take(LONGEST_MESSAGE).collect();
    // llguidance's own advice is only about recursion, but a long list of alternatives is the usual cause.
    if message.contains("Current row has") {
        message += ", or write a long list of texts as one terminal";
    }
    message
}
