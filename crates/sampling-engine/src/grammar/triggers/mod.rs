//! A grammar that sleeps until one of `grammar_triggers` matches the output, and then applies from
//! the start of that match.
//!
//! While the grammar sleeps, the mask allows every token except those that would wake the grammar with a text that it
//! refuses. `threads` runs the patterns, `reading` keeps them in step with one sample's text, and `waking` finds the
//! tokens that would complete a match. The text is never searched again, however long it is.

mod reading;
mod threads;
mod waking;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use regex_automata::nfa::thompson::{self, NFA};
use sampling_params::ParamsError;

use super::allowance::Allowance;
use super::matcher::{GrammarMatcher, MatcherContext, Trial};
use super::patterns::{self, Alphabet};
use super::walk::Meter;
use super::{Constraint, locked, set_allowed, work};
use crate::BoxError;
use reading::{Outcome, Readings};
use threads::{Stepper, Threads};
use waking::Waking;

/// The most memory that the NFA of a request's patterns may take.
const MOST_PATTERN_BYTES: usize = 1 << 20;

/// The allowance for parsing the patterns. It is small under any limits, as the caller's thread does that work.
const PARSING_STEPS: usize = 8 << 20;

/// The compiled patterns of one request, which its samples share.
pub(super) struct Triggers {
    nfa: NFA,
    known: Mutex<KnownWaking>,
}

/// The waking tokens of the threads for which a mask has been made.
#[derive(Default)]
struct KnownWaking {
    /// A search that went past its budget is kept too, so that the other samples do not repeat it.
    by_threads: HashMap<Threads, Result<Arc<Waking>, String>>,
    /// The size of the keys and the values together.
    size: usize,
}

/// A matcher that applies only once a trigger has matched.
#[derive(Clone)]
pub(super) struct Triggered {
    triggers: Arc<Triggers>,
    matcher: GrammarMatcher,
    /// The text that was read while asleep, including all of the token that woke the grammar.
    text: Vec<u8>,
    /// The offset in `text` of each token that was accepted while asleep.
    token_starts: Vec<usize>,
    /// The number of tokens accepted after the waking one. `None` means that the grammar sleeps.
    since_waking: Option<usize>,
    /// After a rollback, the latest reading can be short of the text's end.
    readings: Readings,
}

impl Triggers {
    /// Compiles the patterns. The call fails if one is invalid, or if they are too large.
    pub(super) fn new(patterns: &[String]) -> Result<Self, ParamsError> {
        let nfa = compile(patterns).map_err(|fault| {
            let expected = format!("regular expressions in Rust's syntax ({fault})");
            ParamsError::invalid(
                "grammar_triggers",
                format!("a list of {}", patterns.len()),
                expected,
            )
        })?;
        Ok(Self { nfa, known: Mutex::default() })
    }

    /// Returns the waking tokens of `threads`. Finding them takes a pass over the whole vocabulary, so they are cached.
    fn waking(&self, threads: &Threads, context: &MatcherContext) -> Result<Arc<Waking>, String> {
        let mut known = locked(&self.known);
        if let Some(waking) = known.by_threads.get(threads) {
            return waking.clone();
        }
        let index = &context.index;
        let mut meter = Meter::new(context.budget.token_work / 2);
        let waking = waking::find(&self.nfa, threads, index, &mut meter);
        context.tally.add(meter.total() + work::PER_TRIGGER_BYTE * index.token_bytes as u64);
        let waking = waking.map(Arc::new);

        // With some patterns, every token is a waking token at each of many positions. Emptying the
        // map keeps its memory in proportion to the vocabulary.
        if known.size > index.vocab_size as usize {
            *known = KnownWaking::default();
        }
        known.size += threads.words() + waking.as_ref().map_or(0, |waking| waking.size());
        known.by_threads.insert(threads.clone(), waking.clone());
        waking
    }
}

fn compile(patterns: &[String]) -> Result<NFA, String> {
    let allowance = Allowance::new(PARSING_STEPS);
    let mut expressions = Vec::new();
    for pattern in patterns {
        // Even an empty pattern has a tree.
        allowance.spend(200)?;
        expressions.push(patterns::parse(pattern, Alphabet::Characters, &allowance)?);
    }
    let nfa = thompson::Compiler::new()
        .configure(thompson::Config::new().nfa_size_limit(Some(MOST_PATTERN_BYTES)))
        .build_many_from_hir(&expressions)
        .map_err(|error| error.to_string())?;
    if nfa.look_set_any().contains_word_unicode() {
        return Err(r"the edge of a word has to be written for ASCII, as in (?-u:\b)".into());
    }
    Ok(nfa)
}

impl Triggered {
    /// Wraps `matcher`, which has taken no token. `lead` is the text that comes before the first
    /// token, and can itself wake the grammar.
    pub(super) fn new(
        triggers: Arc<Triggers>,
        matcher: GrammarMatcher,
        lead: &[u8],
    ) -> Result<Self, BoxError> {
        let readings = Readings::new(&triggers.nfa, matcher.context().budget.token_work / 2);
        let mut triggered = Self {
            triggers,
            matcher,
            text: Vec::new(),
            token_starts: Vec::new(),
            since_waking: None,
            readings,
        };
        triggered.read_asleep(lead)?;
        Ok(triggered)
    }

    /// Reads one token's `bytes` after the latest reading. Returns where the grammar's text starts, if they wake it.
    fn read_token(&mut self, bytes: &[u8]) -> Result<Option<usize>, String> {
        if bytes.is_empty() {
            return Ok(None);
        }
        let context = self.matcher.context();
        let mut meter = Meter::new(context.budget.token_work);
        let outcome =
            self.readings.latest().read(&mut Stepper::new(&self.triggers.nfa, &mut meter), bytes);
        context.tally.add(meter.total());
        match outcome? {
            Outcome::Woken(start) => Ok(Some(start)),
            Outcome::Asleep(reading) => self.readings.push(reading).map(|()| None),
        }
    }

    /// Reads the tokens again whose readings were not kept. None of them woke the grammar before, so none does now.
    fn catch_up(&mut self) -> Result<(), String> {
        while self.readings.latest().length < self.text.len() {
            let start = self.readings.latest().length;
            let next_token = self.token_starts.partition_point(|&other| other <= start);
            let end = self.token_starts.get(next_token).copied().unwrap_or(self.text.len());
            let bytes = self.text[start..end].to_vec();
            if self.read_token(&bytes)?.is_some() {
                return Err("the grammar woke in a text that it had slept through".into());
            }
        }
        Ok(())
    }

    /// Reads `bytes` while the grammar sleeps, and wakes it if they complete a match. After an
    /// error the constraint is as it was.
    fn read_asleep(&mut self, bytes: &[u8]) -> Result<(), BoxError> {
        self.catch_up()?;
        if let Some(start) = self.read_token(bytes)? {
            self.matcher.accept_bytes(&[&self.text, bytes].concat()[start..])?;
            self.since_waking = Some(0);
        }
        self.text.extend_from_slice(bytes);
        Ok(())
    }

    /// Allows every token but those that would wake the grammar with a text that it refuses.
    fn fill_sleeping_mask(&mut self, words: &mut [u32]) -> Result<(), BoxError> {
        self.catch_up()?;
        let reading = self.readings.latest();
        let waking = self.triggers.waking(&reading.threads, self.matcher.context())?;
        let mut trials = vec![Trial { text: &[], tokens: &waking.within }];
        for (&offset, tokens) in reading.offsets.iter().zip(&waking.after_listed) {
            trials.push(Trial { text: &self.text[offset..], tokens });
        }
        trials.retain(|trial| !trial.tokens.is_empty());

        words.fill(u32::MAX);
        if !trials.is_empty() {
            for id in self.matcher.refused_tokens(&trials)? {
                set_allowed(words, id, false);
            }
        }
        Ok(())
    }
}

impl Constraint for Triggered {
    fn fill_mask(&mut self, words: &mut [u32]) -> Result<(), BoxError> {
        if self.since_waking.is_some() {
            self.matcher.fill_mask(words)
        } else {
            self.fill_sleeping_mask(words)
        }
    }

    fn accept(&mut self, token: u32) -> Result<(), BoxError> {
        if let Some(count) = &mut self.since_waking {
            self.matcher.accept(token)?;
            *count += 1;
        } else {
            let start = self.text.len();
            let index = self.matcher.index();
            self.read_asleep(index.table.bytes_of(token))?;
            self.token_starts.push(start);
        }
        Ok(())
    }

    fn roll_back(&mut self, tokens: usize) -> Result<(), BoxError> {
        let awake_count = self.since_waking.unwrap_or(0);
        if tokens <= awake_count {
            if let Some(count) = &mut self.since_waking {
                *count -= tokens;
            }
            return self.matcher.roll_back(tokens);
        }

        // The rollback reaches tokens that were accepted while asleep, so the grammar sleeps again.
        let kept = self.token_starts.len().saturating_sub(tokens - awake_count);
        if let Some(&first_dropped) = self.token_starts.get(kept) {
            self.text.truncate(first_dropped);
        }
        self.token_starts.truncate(kept);
        self.readings.truncate(self.text.len());
        self.since_waking = None;
        self.matcher.roll_back(self.matcher.taken_count())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn is_finished(&self) -> bool {
        self.matcher.is_finished()
    }
}
