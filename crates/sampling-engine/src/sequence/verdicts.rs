//! Judging the tokens that touch the markup of an output.
//!
//! The markup has no grammar of its own. A token is allowed there if a copy of the sequence's reading can take it, so
//! the masks cannot disagree with the message. Where a token runs on into arguments or into an answer, the grammar of
//! those has to allow the rest of it too.

use smallvec::SmallVec;

use crate::cost::meter::Meter;
use crate::grammar::{Beginnings, Enforcer, Lead, Output, selector};
use crate::reading::{Event, Layout, Piece, Reading};

/// The [work](crate::Cost::work) of one verdict, of each byte that it reads, and of each question that it asks a grammar.
const VERDICT_WORK: u64 = 300;
const BYTE_WORK: u64 = 20;
const QUESTION_WORK: u64 = 700;
/// The work of applying a verdict that is known already.
const KNOWN_VERDICT_WORK: u64 = 10;

/// What the markup says about a token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    Refused,
    /// The token could be part of a call, or of other markup that comes after the start of the answer.
    Allowed,
    /// The token is or could be part of the thinking or of a marker before the answer, so no constraint on the answer
    /// has a say.
    BeforeAnswer,
    /// The token only goes on with the thinking or the answer, and so does every longer token that starts with it,
    /// unless that holds a whole marker.
    Plain,
}

/// Gives verdicts on the tokens that could come after one reading.
pub(super) struct Judge<'a> {
    layout: &'a Layout,
    reading: &'a Reading,
    answer: Referee<'a>,
    arguments: Referee<'a>,
    /// The work of the verdicts so far, without that of the grammars.
    own_work: u64,
    /// The most work that the verdicts can take, with the meter that words the refusal.
    limit: Option<(u64, &'a Meter)>,
}

/// A grammar that is asked how its text can begin. It is made ready only when the first question comes.
struct Referee<'a> {
    enforcer: Option<&'a Enforcer>,
    beginnings: Option<Beginnings<'a>>,
    question_count: u64,
}

impl Referee<'_> {
    fn allows(&mut self, bytes: &[u8]) -> Result<bool, String> {
        let Some(enforcer) = self.enforcer else { return Ok(true) };
        let beginnings = match &mut self.beginnings {
            Some(beginnings) => beginnings,
            unready => unready.insert(enforcer.beginnings()?),
        };
        self.question_count += 1;
        beginnings(bytes)
    }
}

impl<'a> Judge<'a> {
    /// `answer` and `arguments` are the enforcers of those grammars. Without one, any text passes for that part.
    pub(super) fn new(
        layout: &'a Layout,
        reading: &'a Reading,
        answer: Option<&'a Enforcer>,
        arguments: Option<&'a Enforcer>,
    ) -> Self {
        let referee = |enforcer| Referee { enforcer, beginnings: None, question_count: 0 };
        Self {
            layout,
            reading,
            answer: referee(answer),
            arguments: referee(arguments),
            own_work: 0,
            limit: None,
        }
    }

    /// Makes the verdicts fail once they have taken more than `work_left`.
    pub(super) fn limit_work(&mut self, work_left: u64, meter: &'a Meter) {
        self.limit = Some((work_left, meter));
    }

    pub(super) fn own_work(&self) -> u64 {
        self.own_work
    }

    /// Counts the work of applying this many verdicts that are known already.
    pub(super) fn charge_for_known(&mut self, count: usize) -> Result<(), String> {
        self.charge(KNOWN_VERDICT_WORK * count as u64)
    }

    fn charge(&mut self, work: u64) -> Result<(), String> {
        self.own_work += work;
        let question_count = self.answer.question_count + self.arguments.question_count;
        match self.limit {
            Some((work_left, meter))
                if self.own_work + QUESTION_WORK * question_count > work_left =>
            {
                Err(meter.refusal())
            }
            _ => Ok(()),
        }
    }

    /// Judges `piece` as the next one. Arguments that are already under way are left to their own enforcer.
    pub(super) fn verdict(&mut self, piece: Piece<'_>) -> Result<Verdict, String> {
        self.charge(VERDICT_WORK + BYTE_WORK * piece.bytes.len() as u64)?;
        let Self { layout, reading, .. } = *self;
        let mut next = reading.clone();
        let mut calls: SmallVec<[(usize, usize); 2]> = SmallVec::new();
        let fits = next.read(layout, piece, |event| {
            if let Event::Call { tool, arguments_start, .. } = event {
                calls.push((tool, arguments_start - reading.byte_len()));
            }
        });
        if !fits {
            return Ok(Verdict::Refused);
        }
        for &(tool, offset) in &calls {
            if !self.arguments_can_begin(tool, piece, offset)? {
                return Ok(Verdict::Refused);
            }
        }

        if next.is_thinking() {
            let is_plain = reading.is_thinking() && !next.is_in_markup();
            return Ok(if is_plain { Verdict::Plain } else { Verdict::BeforeAnswer });
        }
        if next.is_undecided() {
            return Ok(Verdict::BeforeAnswer);
        }
        let is_in_answer = next.takes_answer(layout) && !next.is_in_markup();
        if reading.is_thinking() || next.answer_start() != reading.answer_start() {
            let lead = &piece.bytes[next.answer_start().byte - reading.byte_len()..];
            let is_refused = is_in_answer && !lead.is_empty() && !self.answer.allows(lead)?;
            return Ok(if is_refused { Verdict::Refused } else { Verdict::BeforeAnswer });
        }
        let is_plain = is_in_answer && reading.takes_answer(layout) && calls.is_empty();
        Ok(if is_plain { Verdict::Plain } else { Verdict::Allowed })
    }

    /// Whether the arguments of `tool` can begin with the bytes of `piece` from `offset` on.
    fn arguments_can_begin(
        &mut self,
        tool: usize,
        piece: Piece<'_>,
        offset: usize,
    ) -> Result<bool, String> {
        let (Some(calls), Some(enforcer)) = (&self.layout.calls, self.arguments.enforcer) else {
            return Ok(true);
        };
        let selector = selector(tool, calls.offer.tools.len());
        match piece.token.filter(|token| calls.notation_tokens.contains(token)) {
            Some(token) => {
                enforcer.check()?;
                let start = Output {
                    lead: Lead::Bytes(selector.as_bytes()),
                    tokens: &[],
                    fingerprint: &|_| 0,
                };
                Ok(enforcer.is_finished_by(start, token).is_ok())
            }
            None => self.arguments.allows(&[selector.as_bytes(), &piece.bytes[offset..]].concat()),
        }
    }

    /// Lists what [`for_each_token`](Self::for_each_token) visits, in its order.
    pub(super) fn all_verdicts(&mut self) -> Result<Vec<(u32, Verdict)>, String> {
        let mut verdicts = Vec::new();
        self.for_each_token(|token, verdict| verdicts.push((token, verdict)))?;
        Ok(verdicts)
    }

    /// Calls `visit` with the verdict on each token whose verdict may not be [`Verdict::Plain`]. The reading is not
    /// inside arguments. If a token is visited twice, the later verdict is the right one.
    pub(super) fn for_each_token(
        &mut self,
        mut visit: impl FnMut(u32, Verdict),
    ) -> Result<(), String> {
        let Self { layout, reading, .. } = *self;
        let Some(table) = &layout.table else { return Ok(()) };
        let mut failure = None;
        if reading.is_in_markup() {
            table.walk(|bytes, tokens| {
                let verdict = self.verdict(Piece { token: None, bytes }).unwrap_or_else(|error| {
                    failure = Some(error);
                    Verdict::Refused
                });
                // Where text is free, a refused token's longer relatives have to be refused one by one.
                let goes_on = match verdict {
                    Verdict::Plain => return false,
                    Verdict::Refused => {
                        failure.is_none() && (reading.is_thinking() || reading.takes_answer(layout))
                    }
                    Verdict::Allowed | Verdict::BeforeAnswer => true,
                };
                for &token in tokens {
                    visit(token, verdict);
                }
                goes_on
            });
        }
        if let Some(error) = failure {
            return Err(error);
        }

        // A token that holds a whole marker can start as plain text, so the walk does not reach it.
        let holding_markers = match &layout.calls {
            _ if reading.is_thinking() => &layout.tokens_ending_thinking[..],
            Some(calls) if reading.takes_answer(layout) => &calls.tokens_starting_calls,
            _ => &[],
        };
        for token in holding_markers.iter().copied().chain(layout.marker_tokens()) {
            let bytes = table.bytes_of(token);
            if !bytes.is_empty() {
                visit(token, self.verdict(Piece { token: Some(token), bytes })?);
            }
        }
        Ok(())
    }
}
