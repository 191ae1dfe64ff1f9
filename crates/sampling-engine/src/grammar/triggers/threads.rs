//! Running the triggers' patterns over a text, one byte at a time, without ever going back.
//!
//! This is a Pike VM. A *thread* is a match that is under way: a state of the patterns' NFA, and the [`Place`] at which
//! each of its groups started. Threads are kept in the order of their priority, so the first to match is the match
//! that a search of the whole text would find.

use regex_automata::nfa::thompson::{NFA, State};
use regex_automata::util::look::{Look, LookSet};
use regex_automata::util::primitives::StateID;

use crate::grammar::walk::Meter;
use crate::grammar::work;

/// The most states and places in the threads at one position. Every sample keeps several such lists.
const MOST_WORDS: usize = 4096;

/// Where a group started. Neither form depends on the length of the text, so the same threads come up again and again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Place {
    /// This many bytes back, inside the current token.
    Back(u32),
    /// In an earlier token. This is an index into a list of offsets that is kept beside the threads.
    Listed(u32),
}

/// All the threads at one position of a text.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Threads {
    /// A byte that every assertion treats as it does the last one read. `None` at the start of the text.
    previous: Option<u8>,
    states: Vec<StateID>,
    /// For each thread in turn, the place of each group. It is `None` for a group that has not started or was empty.
    pub(super) places: Vec<Option<Place>>,
}

impl Threads {
    /// The threads at the start of a text.
    pub(super) fn at_start(nfa: &NFA) -> Self {
        Self {
            previous: None,
            states: vec![nfa.start_unanchored()],
            places: vec![None; group_count(nfa)],
        }
    }

    /// The number of states and places, which is in proportion to the memory.
    pub(super) fn words(&self) -> usize {
        self.states.len() + self.places.len()
    }
}

/// The most groups in any of the patterns. The whole match is group 0.
fn group_count(nfa: &NFA) -> usize {
    nfa.patterns().map(|pattern| nfa.group_info().group_len(pattern)).max().unwrap_or(1)
}

/// Threads after all the moves that read no byte.
pub(super) enum Settled {
    /// A pattern has matched, and the grammar's text starts here.
    Matched(Place),
    /// Each thread is in a state that reads a byte.
    Waiting(Threads),
}

/// One move of the search for the states that a thread can reach.
enum Move {
    Visit(StateID),
    /// Gives a group its earlier place back, once all that follows a change to it has been visited.
    Restore(usize, Option<Place>),
}

/// Moves threads on, and charges a meter for that.
pub(super) struct Stepper<'a> {
    nfa: &'a NFA,
    pub(super) meter: &'a mut Meter,
    groups: usize,
    /// For each state of the NFA, the last `round` in which it was visited.
    visits: Vec<u32>,
    round: u32,
}

impl<'a> Stepper<'a> {
    pub(super) fn new(nfa: &'a NFA, meter: &'a mut Meter) -> Self {
        meter.charge(nfa.states().len() as u64);
        Self { nfa, meter, groups: group_count(nfa), visits: vec![0; nfa.states().len()], round: 0 }
    }

    /// Whether a pattern has an assertion that depends on which bytes are next to it.
    pub(super) fn looks_at_bytes(&self) -> bool {
        let of_whole_text = LookSet::singleton(Look::Start).insert(Look::End);
        !self.nfa.look_set_any().subtract(of_whole_text).is_empty()
    }

    /// Makes the moves that read no byte. `next` is the byte that comes next, or `None` if the text ends.
    pub(super) fn settle(
        &mut self,
        threads: &Threads,
        next: Option<u8>,
    ) -> Result<Settled, String> {
        let neighbours: Vec<u8> = threads.previous.into_iter().chain(next).collect();
        let position = usize::from(threads.previous.is_some());
        let mut waiting =
            Threads { previous: threads.previous, states: Vec::new(), places: Vec::new() };
        let mut moves = Vec::new();
        let mut places = Vec::new();
        self.round += 1;
        self.meter.charge(work::PER_CALL);
        for (&first, own_places) in threads.states.iter().zip(threads.places.chunks(self.groups)) {
            own_places.clone_into(&mut places);
            moves.push(Move::Visit(first));
            while let Some(next_move) = moves.pop() {
                self.meter.charge(work::PER_TRIGGER_STATE);
                let id = match next_move {
                    Move::Visit(id) => id,
                    Move::Restore(group, place) => {
                        places[group] = place;
                        continue;
                    }
                };
                if std::mem::replace(&mut self.visits[id.as_usize()], self.round) == self.round {
                    continue;
                }
                match *self.nfa.state(id) {
                    State::Fail => {}
                    State::Match { .. } => {
                        let first_group = places[1..].iter().find_map(|&place| place);
                        return Ok(Settled::Matched(
                            first_group.or(places[0]).unwrap_or(Place::Back(0)),
                        ));
                    }
                    State::Look { look, next } => {
                        if self.nfa.look_matcher().matches(look, &neighbours, position) {
                            moves.push(Move::Visit(next));
                        }
                    }
                    State::Union { ref alternates } => {
                        moves.extend(alternates.iter().rev().map(|&next| Move::Visit(next)));
                    }
                    State::BinaryUnion { alt1, alt2 } => {
                        moves.extend([Move::Visit(alt2), Move::Visit(alt1)]);
                    }
                    State::Capture { next, group_index, slot, .. } => {
                        let group = group_index.as_usize();
                        moves.extend([Move::Restore(group, places[group]), Move::Visit(next)]);
                        // A group has two slots, of which the even one is its start.
                        if slot.as_usize().is_multiple_of(2) {
                            places[group] = Some(Place::Back(0));
                        } else if places[group] == Some(Place::Back(0)) {
                            places[group] = None;
                        }
                    }
                    State::ByteRange { .. } | State::Sparse(_) | State::Dense(_) => {
                        waiting.states.push(id);
                        waiting.places.extend(&places);
                        self.meter.charge(self.groups as u64 * work::PER_TRIGGER_BYTE);
                        self.check()?;
                    }
                }
            }
        }
        self.check()?;
        Ok(Settled::Waiting(waiting))
    }

    /// Has settled threads read `byte`. Those that cannot are dropped.
    pub(super) fn read(&mut self, waiting: &Threads, byte: u8) -> Result<Threads, String> {
        let previous = match byte {
            _ if !self.looks_at_bytes() => b' ',
            b'\n' | b'\r' => byte,
            _ if byte.is_ascii_alphanumeric() || byte == b'_' => b'_',
            _ => b' ',
        };
        let mut threads =
            Threads { previous: Some(previous), states: Vec::new(), places: Vec::new() };
        for (&id, places) in waiting.states.iter().zip(waiting.places.chunks(self.groups)) {
            let next = match self.nfa.state(id) {
                State::ByteRange { trans } => Some(trans.next).filter(|_| trans.matches_byte(byte)),
                State::Sparse(transitions) => transitions.matches_byte(byte),
                State::Dense(transitions) => transitions.matches_byte(byte),
                _ => None,
            };
            let Some(next) = next else { continue };
            threads.states.push(next);
            threads.places.extend(places.iter().map(|&place| match place {
                Some(Place::Back(bytes)) => Some(Place::Back(bytes + 1)),
                _ => place,
            }));
        }
        let steps = work::PER_TRIGGER_BYTE * waiting.states.len() as u64
            + work::PER_TRIGGER_STATE * threads.words() as u64;
        self.meter.charge(work::PER_CALL + steps);
        self.check()?;
        if threads.words() > MOST_WORDS {
            return Err(format!(
                "grammar_triggers are too complex: the matches under way and their groups are past the limit of {MOST_WORDS}"
            ));
        }
        Ok(threads)
    }

    fn check(&self) -> Result<(), String> {
        self.meter.check().map_err(|error| format!("in grammar_triggers, {error}"))
    }
}
