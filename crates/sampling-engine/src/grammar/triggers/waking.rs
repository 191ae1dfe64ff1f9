//! Finding the *waking* tokens, which would complete a match of a trigger.
//!
//! Every token of the vocabulary is read from the same threads. Most of them lead to threads that others have led to
//! before, so each step is worked out once and put in a table, as in a lazy DFA.

use std::collections::HashMap;
use std::rc::Rc;

use regex_automata::nfa::thompson::NFA;
use regex_automata::util::alphabet::ByteClasses;

use super::threads::{Place, Settled, Stepper, Threads};
use crate::grammar::index::Index;
use crate::grammar::matcher::TokenEnd;
use crate::grammar::walk::Meter;
use crate::grammar::work;

/// The waking tokens of some threads, each with the part of it that the grammar would be given.
#[derive(Default)]
pub(super) struct Waking {
    /// The tokens inside which the grammar's text would start.
    pub(super) within: Vec<TokenEnd>,
    /// For each [`Place::Listed`], the tokens after which the grammar's text would start there.
    pub(super) after_listed: Vec<Vec<TokenEnd>>,
}

impl Waking {
    /// The number of tokens and lists, which is in proportion to the memory.
    pub(super) fn size(&self) -> usize {
        self.within.len() + self.after_listed.iter().map(|list| 4 + list.len()).sum::<usize>()
    }
}

/// What happens to some threads at one byte, or at the end of a token.
#[derive(Clone, Copy)]
enum Step {
    Unknown,
    /// They have matched before that byte.
    Matched(Place),
    /// They become the threads with this number.
    Next(u32),
}

/// The steps that have been worked out.
struct Table<'a> {
    stepper: Stepper<'a>,
    classes: &'a ByteClasses,
    /// For each number in turn, a step for each class of bytes, and then one for the end.
    steps: Vec<Step>,
    threads: Vec<Rc<Threads>>,
    numbers: HashMap<Rc<Threads>, u32>,
    /// For each number, its threads as they are settled before any byte. Only some patterns allow that.
    settled: Vec<Option<Rc<Settled>>>,
}

/// Finds the waking tokens of `threads`, or fails if that exhausts `meter`.
pub(super) fn find(
    nfa: &NFA,
    threads: &Threads,
    index: &Index,
    meter: &mut Meter,
) -> Result<Waking, String> {
    let mut table = Table {
        stepper: Stepper::new(nfa, meter),
        classes: nfa.byte_classes(),
        steps: Vec::new(),
        threads: Vec::new(),
        numbers: HashMap::new(),
        settled: Vec::new(),
    };
    table.number(threads.clone());
    let mut waking = Waking::default();
    for id in 0..index.vocab_size {
        match table.first_match(index.table.bytes_of(id))? {
            None => {}
            Some((count, Place::Back(bytes))) => {
                waking.within.push(TokenEnd { id, start: count - bytes })
            }
            Some((_, Place::Listed(place))) => {
                let place = place as usize;
                if waking.after_listed.len() <= place {
                    waking.after_listed.resize(place + 1, Vec::new());
                }
                waking.after_listed[place].push(TokenEnd { id, start: 0 });
            }
        }
    }
    Ok(waking)
}

impl Table<'_> {
    fn number(&mut self, threads: Threads) -> u32 {
        if let Some(&known) = self.numbers.get(&threads) {
            return known;
        }
        let number = self.threads.len() as u32;
        let threads = Rc::new(threads);
        self.numbers.insert(threads.clone(), number);
        self.threads.push(threads);
        self.settled.push(None);
        self.steps.resize(self.steps.len() + self.classes.alphabet_len(), Step::Unknown);
        self.stepper.meter.charge(work::PER_TRIGGER_STATE * self.classes.alphabet_len() as u64);
        number
    }

    /// Reads a token from the first threads. If a pattern matches, returns how many bytes had been read, and the place.
    fn first_match(&mut self, bytes: &[u8]) -> Result<Option<(u32, Place)>, String> {
        if bytes.is_empty() {
            return Ok(None);
        }
        let width = self.classes.alphabet_len();
        let mut number = 0;
        for count in 0..=bytes.len() {
            let next = bytes.get(count).copied();
            let column = next.map_or(width - 1, |byte| self.classes.get(byte).into());
            let cell = number as usize * width + column;
            if matches!(self.steps[cell], Step::Unknown) {
                self.steps[cell] = self.work_out(number, next)?;
            }
            match self.steps[cell] {
                Step::Matched(place) => return Ok(Some((count as u32, place))),
                Step::Next(after) => number = after,
                Step::Unknown => {}
            }
        }
        Ok(None)
    }

    #[cold]
    fn work_out(&mut self, number: u32, next: Option<u8>) -> Result<Step, String> {
        let at = number as usize;
        let is_shared = next.is_some() && !self.stepper.looks_at_bytes();
        let settled = match &self.settled[at] {
            Some(settled) if is_shared => settled.clone(),
            _ => Rc::new(self.stepper.settle(&self.threads[at], next)?),
        };
        if is_shared {
            self.settled[at] = Some(settled.clone());
        }
        Ok(match (&*settled, next) {
            (&Settled::Matched(place), _) => Step::Matched(place),
            (Settled::Waiting(_), None) => Step::Next(number),
            (Settled::Waiting(waiting), Some(byte)) => {
                let threads = self.stepper.read(waiting, byte)?;
                Step::Next(self.number(threads))
            }
        })
    }
}
