//! A grammar that sleeps until a pattern matches the output, and then takes the text from there on.
//!
//! While it sleeps, every token is allowed but those that would wake it with a text that it refuses.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson;
use regex_automata::{Input, meta};
use sampling_params::ParamsError;

use super::guided::Guided;
use super::index::Index;
use super::{Constraint, allow, locked};
use crate::BoxError;

const MOST_PATTERN_BYTES: usize = 1 << 20;
const TOO_COMPLEX: &str = "grammar_triggers are too complex: their states do not fit in 2 MiB";

/// One request's patterns.
pub(super) struct Triggers {
    /// Tells whether they match, a byte at a time.
    automaton: DFA,
    /// Tells where.
    finder: meta::Regex,
    explored: Mutex<Explored>,
}

struct Explored {
    states: Cache,
    /// The tokens that lead from a state to a match, each with how many of its bytes that takes.
    waking: HashMap<Mark, Arc<[(u32, usize)]>>,
}

/// A state, which is good until the cache has been cleared once more than this.
type Mark = (usize, LazyStateID);

#[derive(Clone)]
pub(super) struct Triggered {
    triggers: Arc<Triggers>,
    guided: Guided,
    /// Up to the token that woke it.
    text: Vec<u8>,
    /// Where each token that it has taken asleep starts in the text.
    starts: Vec<usize>,
    /// Once it is awake, how many tokens have followed.
    since_waking: Option<usize>,
    /// The state after so much of the text.
    walked: Option<(usize, Mark)>,
}

impl Triggers {
    pub(super) fn new(patterns: &[String]) -> Result<Self, ParamsError> {
        let refusal = |error: &(dyn std::error::Error + 'static)| {
            let causes =
                std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string);
            let expected = format!(
                "regular expressions in Rust's syntax ({})",
                Vec::from_iter(causes).join(": ")
            );
            ParamsError::invalid(
                "grammar_triggers",
                format!("a list of {}", patterns.len()),
                expected,
            )
        };
        let limit = Some(MOST_PATTERN_BYTES);
        let finder = meta::Builder::new()
            .configure(meta::Config::new().nfa_size_limit(limit))
            .build_many(patterns);
        let finder = finder.map_err(|error| refusal(&error))?;
        let automaton = DFA::builder()
            .thompson(thompson::Config::new().nfa_size_limit(limit))
            .build_many(patterns);
        let automaton = automaton.map_err(|error| refusal(&error))?;
        let explored =
            Mutex::new(Explored { states: automaton.create_cache(), waking: HashMap::new() });
        Ok(Self { automaton, finder, explored })
    }

    /// If the patterns match once `bytes` have followed, the fewest of those that make a match.
    fn bytes_to_match(
        &self,
        states: &mut Cache,
        (clearings, mut state): Mark,
        bytes: &[u8],
    ) -> Result<Option<usize>, BoxError> {
        let mut fewest = None;
        for (&byte, count) in bytes.iter().zip(1..) {
            // Only the newest state outlives a clearing.
            let valid = |state: LazyStateID, states: &Cache| {
                (states.clear_count() == clearings).then_some(state).ok_or(TOO_COMPLEX)
            };
            state = valid(self.automaton.next_state(states, state, byte)?, states)?;
            // A match shows one byte late.
            if state.is_match() {
                return Ok(fewest.or(Some(count)));
            }
            let ends_here =
                valid(self.automaton.next_eoi_state(states, state)?, states)?.is_match();
            fewest = fewest.or(ends_here.then_some(count));
            if ends_here && count == bytes.len() {
                return Ok(fewest);
            }
        }
        Ok(None)
    }

    /// Where the grammar's text starts, in a text that matches.
    fn start_in(&self, text: &[u8]) -> usize {
        let mut groups = self.finder.create_captures();
        self.finder.captures(text, &mut groups);
        let first_group = groups.iter().skip(1).flatten().find(|span| !span.is_empty());
        first_group.or(groups.get_group(0)).map_or(text.len(), |span| span.start)
    }
}

impl Triggered {
    /// `lead` comes before its first token.
    pub(super) fn new(
        triggers: Arc<Triggers>,
        guided: Guided,
        lead: &[u8],
    ) -> Result<Self, BoxError> {
        let mut new = Self {
            triggers,
            guided,
            text: Vec::new(),
            starts: Vec::new(),
            since_waking: None,
            walked: None,
        };
        new.read(lead).map(|()| new)
    }

    /// Runs `work` from the state after the text. What others have left in the cache must not make it fail.
    fn at_end<T>(
        &mut self,
        work: impl Fn(&Triggers, &mut Explored, Mark) -> Result<T, BoxError>,
    ) -> Result<T, BoxError> {
        let (triggers @ Triggers { automaton, .. }, explored) =
            (&*self.triggers, &mut *locked(&self.triggers.explored));
        let mut attempt = |explored: &mut Explored| {
            let (length, mut state) = match self.walked.take() {
                Some((length, (clearings, state)))
                    if clearings == explored.states.clear_count() =>
                {
                    (length, state)
                }
                _ => (0, automaton.start_state_forward(&mut explored.states, &Input::new(""))?),
            };
            for &byte in &self.text[length..] {
                state = automaton.next_state(&mut explored.states, state, byte)?;
            }
            let mark = (explored.states.clear_count(), state);
            explored.waking.retain(|known, _| known.0 == mark.0);
            self.walked = Some((self.text.len(), mark));
            work(triggers, explored, mark)
        };
        attempt(explored).or_else(|_| attempt(explored))
    }

    /// Takes bytes while asleep. After an error it is as it was.
    fn read(&mut self, bytes: &[u8]) -> Result<(), BoxError> {
        let count = self.at_end(|triggers, explored, mark| {
            triggers.bytes_to_match(&mut explored.states, mark, bytes)
        })?;
        if let Some(count) = count {
            let text = [&self.text, bytes].concat();
            self.guided
                .accept_bytes(&text[self.triggers.start_in(&text[..self.text.len() + count])..])?;
            self.since_waking = Some(0);
        }
        self.text.extend_from_slice(bytes);
        Ok(())
    }

    fn waking_tokens(&mut self, index: &Index) -> Result<Arc<[(u32, usize)]>, BoxError> {
        self.at_end(|triggers, Explored { states, waking }, mark| {
            if let Some(known) = waking.get(&mark) {
                return Ok(known.clone());
            }
            let mut found = Vec::new();
            for id in 0..index.vocab_size {
                found.extend(
                    triggers
                        .bytes_to_match(states, mark, index.table.bytes_of(id))?
                        .map(|count| (id, count)),
                );
            }
            // Every token can wake it from each of many states.
            if waking.values().map(|tokens| tokens.len()).sum::<usize>() > index.vocab_size as usize
            {
                waking.clear();
            }
            Ok(waking.entry(mark).or_insert(found.into()).clone())
        })
    }
}

impl Constraint for Triggered {
    fn fill_mask(&mut self, words: &mut [u32]) -> Result<(), BoxError> {
        if self.since_waking.is_some() {
            return self.guided.fill_mask(words);
        }
        words.fill(u32::MAX);
        let (index, mut starts) = (self.guided.index(), HashMap::new());
        for &(id, count) in self.waking_tokens(&index)?.iter() {
            let bytes = index.table.bytes_of(id);
            let start: usize = *starts
                .entry(&bytes[..count])
                .or_insert_with(|| self.triggers.start_in(&[&self.text, &bytes[..count]].concat()));
            let (before, own) = (
                self.text.get(start..).unwrap_or_default(),
                &bytes[start.saturating_sub(self.text.len())..],
            );
            allow(words, id, self.guided.allows_bytes(&[before, own].concat())?);
        }
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<(), BoxError> {
        if let Some(count) = &mut self.since_waking {
            return self.guided.accept(token).map(|()| *count += 1);
        }
        let start = self.text.len();
        self.read(self.guided.index().table.bytes_of(token)).map(|()| self.starts.push(start))
    }

    fn roll_back(&mut self, tokens: usize) -> Result<(), BoxError> {
        let awake = self.since_waking.unwrap_or(0);
        if tokens <= awake {
            self.since_waking = self.since_waking.map(|count| count - tokens);
            return self.guided.roll_back(tokens);
        }
        let kept = self.starts.len().saturating_sub(tokens - awake);
        self.text.truncate(self.starts.get(kept).copied().unwrap_or(self.text.len()));
        self.starts.truncate(kept);
        self.walked.take_if(|(length, _)| *length > self.text.len());
        self.since_waking = None;
        self.guided.roll_back(self.guided.taken())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn is_finished(&self) -> bool {
        self.guided.is_finished()
    }
}
