//! A grammar that sleeps until one of `grammar_triggers` matches the output, and then applies from
//! the start of that match.
//!
//! While the grammar sleeps, the text is run through a lazy DFA of the patterns. A token that would
//! complete a match is a *waking* token. The mask then allows every token, except the waking tokens
//! that would wake the grammar with a text that it refuses.
//!
//! The lazy DFA builds its states on demand, in a cache that it clears when that is full. A clearing
//! invalidates every state id but the newest, so each stored state records when it was made.

use std::collections::HashMap;
use std::error::Error;
use std::sync::{Arc, Mutex};

use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson;
use regex_automata::{Input, meta};
use sampling_params::ParamsError;

use super::index::Index;
use super::matcher::GrammarMatcher;
use super::{Constraint, locked, set_allowed};
use crate::BoxError;

/// The most memory that the NFA of a request's patterns may take.
const MOST_PATTERN_BYTES: usize = 1 << 20;

/// The error when the DFA's cache is cleared in the middle of one piece of work. The size is the
/// default capacity of that cache.
const TOO_COMPLEX: &str = "grammar_triggers are too complex: their states do not fit in 2 MiB";

/// The compiled patterns of one request, which its samples share.
pub(super) struct Triggers {
    /// The automaton tells, one byte at a time, whether any pattern has matched.
    automaton: DFA,
    /// The finder tells where a match and its groups start, which the automaton cannot.
    finder: meta::Regex,
    explored: Mutex<Explored>,
}

/// What the samples of a request have learnt about its automaton.
struct Explored {
    states: Cache,
    /// The waking tokens of the states for which a mask has been made.
    waking: HashMap<DatedState, Arc<[WakingToken]>>,
}

/// A state of the automaton. It is valid only while the cache's count of clearings is `clearings`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct DatedState {
    clearings: usize,
    id: LazyStateID,
}

/// A token that would complete a match.
#[derive(Clone, Copy)]
struct WakingToken {
    id: u32,
    /// How many of the token's bytes it takes to see the match.
    bytes_to_match: usize,
}

/// The automaton's state after the first `length` bytes of a text.
#[derive(Clone, Copy)]
struct WalkedPrefix {
    length: usize,
    state: DatedState,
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
    /// How far the automaton has read `text`, so that a step reads only the new bytes.
    walked: Option<WalkedPrefix>,
}

impl Triggers {
    /// Compiles the patterns. The call fails if one is invalid, or if they are too large.
    pub(super) fn new(patterns: &[String]) -> Result<Self, ParamsError> {
        let limit = Some(MOST_PATTERN_BYTES);
        let finder = meta::Builder::new()
            .configure(meta::Config::new().nfa_size_limit(limit))
            .build_many(patterns)
            .map_err(|error| invalid_patterns(patterns, &error))?;
        let automaton = DFA::builder()
            .thompson(thompson::Config::new().nfa_size_limit(limit))
            .build_many(patterns)
            .map_err(|error| invalid_patterns(patterns, &error))?;
        let explored = Explored { states: automaton.create_cache(), waking: HashMap::new() };
        Ok(Self { automaton, finder, explored: Mutex::new(explored) })
    }

    /// Runs the automaton from `start` over `bytes`. If the text has a match after all of them,
    /// returns the fewest of the bytes after which a match could be seen.
    fn bytes_to_match(
        &self,
        states: &mut Cache,
        start: DatedState,
        bytes: &[u8],
    ) -> Result<Option<usize>, BoxError> {
        // The caller goes on using `start`, which a clearing would invalidate.
        let check_not_cleared = |states: &Cache| {
            if states.clear_count() == start.clearings { Ok(()) } else { Err(TOO_COMPLEX) }
        };
        let mut state = start.id;
        let mut fewest = None;
        for (&byte, count) in bytes.iter().zip(1..) {
            state = self.automaton.next_state(states, state, byte)?;
            check_not_cleared(states)?;
            // The automaton reports a match one byte late, so this match ended before `byte`.
            if state.is_match() {
                return Ok(fewest.or(Some(count)));
            }

            // A match that ends with `byte` shows only by asking what happens if the text ends.
            let state_at_end = self.automaton.next_eoi_state(states, state)?;
            check_not_cleared(states)?;
            if state_at_end.is_match() {
                fewest = fewest.or(Some(count));
                if count == bytes.len() {
                    return Ok(fewest);
                }
            }
        }
        Ok(None)
    }

    /// Returns the offset at which the grammar's text starts, in a `text` that has a match. That is
    /// the start of the match's first group that is not empty, or else of the match itself.
    fn grammar_start(&self, text: &[u8]) -> usize {
        let mut groups = self.finder.create_captures();
        self.finder.captures(text, &mut groups);
        let first_group = groups.iter().skip(1).flatten().find(|span| !span.is_empty());
        let whole_match = groups.get_group(0);
        first_group.or(whole_match).map_or(text.len(), |span| span.start)
    }

    /// Returns the automaton's state after `text`, and records it in `walked`. The walk resumes
    /// from `walked` if that state is still valid.
    fn walk(
        &self,
        explored: &mut Explored,
        text: &[u8],
        walked: &mut Option<WalkedPrefix>,
    ) -> Result<DatedState, BoxError> {
        let states = &mut explored.states;
        let resumed = walked.take().filter(|prefix| prefix.state.clearings == states.clear_count());
        let mut id = match resumed {
            Some(prefix) => prefix.state.id,
            None => self.automaton.start_state_forward(states, &Input::new(""))?,
        };
        let already_read = resumed.map_or(0, |prefix| prefix.length);
        for &byte in &text[already_read..] {
            id = self.automaton.next_state(states, id, byte)?;
        }
        let state = DatedState { clearings: states.clear_count(), id };
        explored.waking.retain(|known, _| known.clearings == state.clearings);
        *walked = Some(WalkedPrefix { length: text.len(), state });
        Ok(state)
    }

    /// Returns the waking tokens of `state`. Finding them takes a pass over the whole vocabulary,
    /// so they are cached.
    fn waking_tokens(
        &self,
        explored: &mut Explored,
        state: DatedState,
        index: &Index,
    ) -> Result<Arc<[WakingToken]>, BoxError> {
        let Explored { states, waking } = explored;
        if let Some(known) = waking.get(&state) {
            return Ok(known.clone());
        }
        let mut found = Vec::new();
        for id in 0..index.vocab_size {
            let bytes = index.table.bytes_of(id);
            if let Some(bytes_to_match) = self.bytes_to_match(states, state, bytes)? {
                found.push(WakingToken { id, bytes_to_match });
            }
        }
        // With some patterns, every token is a waking token in each of many states. Emptying the
        // map keeps its memory in proportion to the vocabulary.
        let cached_count: usize = waking.values().map(|tokens| tokens.len()).sum();
        if cached_count > index.vocab_size as usize {
            waking.clear();
        }
        let found: Arc<[WakingToken]> = found.into();
        waking.insert(state, found.clone());
        Ok(found)
    }
}

/// The error for patterns that do not compile, with all the causes of `error`.
fn invalid_patterns(patterns: &[String], error: &(dyn Error + 'static)) -> ParamsError {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    let causes: Vec<String> = causes.map(ToString::to_string).collect();
    let expected = format!("regular expressions in Rust's syntax ({})", causes.join(": "));
    ParamsError::invalid("grammar_triggers", format!("a list of {}", patterns.len()), expected)
}

impl Triggered {
    /// Wraps `matcher`, which has taken no token. `lead` is the text that comes before the first
    /// token, and can itself wake the grammar.
    pub(super) fn new(
        triggers: Arc<Triggers>,
        matcher: GrammarMatcher,
        lead: &[u8],
    ) -> Result<Self, BoxError> {
        let mut triggered = Self {
            triggers,
            matcher,
            text: Vec::new(),
            token_starts: Vec::new(),
            since_waking: None,
            walked: None,
        };
        triggered.read_asleep(lead)?;
        Ok(triggered)
    }

    /// Runs `work` with the automaton's state after `text`.
    ///
    /// The work fails if the cache is cleared under it, and other samples may have left the cache
    /// nearly full. That must not fail this sample, so failed work is tried once more, on the cache
    /// that has just been cleared.
    fn with_current_state<T>(
        &mut self,
        work: impl Fn(&Triggers, &mut Explored, DatedState) -> Result<T, BoxError>,
    ) -> Result<T, BoxError> {
        let triggers = &*self.triggers;
        let mut explored = locked(&triggers.explored);
        let mut attempt = || {
            let state = triggers.walk(&mut explored, &self.text, &mut self.walked)?;
            work(triggers, &mut explored, state)
        };
        attempt().or_else(|_| attempt())
    }

    /// Reads `bytes` while the grammar sleeps, and wakes it if they complete a match. After an
    /// error the constraint is as it was.
    fn read_asleep(&mut self, bytes: &[u8]) -> Result<(), BoxError> {
        let bytes_to_match = self.with_current_state(|triggers, explored, state| {
            triggers.bytes_to_match(&mut explored.states, state, bytes)
        })?;
        if let Some(count) = bytes_to_match {
            let text = [&self.text, bytes].concat();
            let start = self.triggers.grammar_start(&text[..self.text.len() + count]);
            self.matcher.accept_bytes(&text[start..])?;
            self.since_waking = Some(0);
        }
        self.text.extend_from_slice(bytes);
        Ok(())
    }

    /// Allows every token but those that would wake the grammar with a text that it refuses.
    fn fill_sleeping_mask(&mut self, words: &mut [u32]) -> Result<(), BoxError> {
        words.fill(u32::MAX);
        let index = self.matcher.index();
        let waking_tokens = self.with_current_state(|triggers, explored, state| {
            triggers.waking_tokens(explored, state, &index)
        })?;
        // Many tokens complete a match with the same bytes, so one search serves them all.
        let mut grammar_starts: HashMap<&[u8], usize> = HashMap::new();
        for token in waking_tokens.iter() {
            let bytes = index.table.bytes_of(token.id);
            let matching = &bytes[..token.bytes_to_match];
            let start = *grammar_starts
                .entry(matching)
                .or_insert_with(|| self.triggers.grammar_start(&[&self.text, matching].concat()));
            // The grammar's text can start either in the earlier text or inside this token.
            let from_text = self.text.get(start..).unwrap_or_default();
            let from_token = &bytes[start.saturating_sub(self.text.len())..];
            let is_allowed = self.matcher.allows_bytes(&[from_text, from_token].concat())?;
            set_allowed(words, token.id, is_allowed);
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
        if self.walked.is_some_and(|prefix| prefix.length > self.text.len()) {
            self.walked = None;
        }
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
