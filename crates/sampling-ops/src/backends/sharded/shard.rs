//! One rank's columns of the logits, and the questions that a round asks about them.

use std::cell::OnceCell;
use std::ops::Range;
use std::rc::Rc;

use candle_core::Device;

use super::piece::Piece;
use crate::program::op::Op;
use crate::program::survey::{Answer, Part, Question, Surveyor};
use crate::{Error, Logits};

/// What a question is about: this rank's columns of one row, after some ops.
///
/// Clones share their state, so the host copies and edits the columns only once, however many
/// rounds ask about them.
#[derive(Clone)]
pub(super) struct Subject<'a>(Rc<SubjectState<'a>>);

struct SubjectState<'a> {
    part: Part<'a>,
    /// The logits of `part`, once the host has had to work them out. It stays empty if the shard
    /// has a surveyor.
    piece: OnceCell<Piece>,
}

impl<'a> Subject<'a> {
    /// Each of `ops` must be [local](Piece::is_local).
    pub(super) fn new(row: usize, ops: Vec<Op<'a>>) -> Self {
        Self(Rc::new(SubjectState { part: Part { row, ops }, piece: OnceCell::new() }))
    }
}

/// The questions of one round, and then their answers.
///
/// One GPU launch should answer all of a round's questions, so the code that writes the round's
/// words runs twice. In the first pass, [`ask`](Self::ask) notes each question and returns a blank
/// answer. [`answer`](Self::answer) then answers them all. In the second pass, `ask` returns the
/// real answers in turn, so both passes must ask the same questions in the same order.
#[derive(Default)]
pub(super) struct Inquiry<'a> {
    questions: Vec<(Subject<'a>, Question)>,
    /// The answers that have yet to be handed out. It is `None` during the first pass.
    answers: Option<std::vec::IntoIter<Answer>>,
    /// The NaN token that an answer has reported, if any has since this field was last taken.
    pub(super) first_nan: Option<u32>,
}

impl<'a> Inquiry<'a> {
    /// Notes the question in the first pass, and returns its answer in the second.
    pub(super) fn ask(&mut self, subject: &Subject<'a>, question: Question) -> Answer {
        let Some(answers) = &mut self.answers else {
            let blank = Answer::blank(&question);
            self.questions.push((subject.clone(), question));
            return blank;
        };
        let answer = answers.next().unwrap_or_else(|| Answer::blank(&question));
        self.first_nan = self.first_nan.or(answer.first_nan);
        answer
    }

    /// Answers every noted question, and starts the second pass. If this fails, or if the shard is
    /// empty, that pass gets blank answers, so that the rank can still take part in the round.
    pub(super) fn answer(&mut self, shard: &Shard<'_>) -> Result<(), Error> {
        self.answers = Some(Vec::new().into_iter());
        if !self.questions.is_empty() && !shard.columns.is_empty() {
            self.answers = Some(shard.answers(&self.questions)?.into_iter());
        }
        Ok(())
    }
}

/// This rank's columns of a batch of logits.
pub(super) struct Shard<'a> {
    pub(super) logits: Logits<'a>,
    /// The tokens of the whole row that `logits` holds.
    pub(super) columns: Range<usize>,
    /// The back end that answers questions on the logits' own device. With `None`, the rows are
    /// copied to the host.
    pub(super) surveyor: Option<&'a dyn Surveyor>,
}

impl Shard<'_> {
    fn answers(&self, questions: &[(Subject<'_>, Question)]) -> Result<Vec<Answer>, Error> {
        if let Some(surveyor) = self.surveyor {
            let questions: Vec<_> =
                questions.iter().map(|(subject, question)| (&subject.0.part, question)).collect();
            return surveyor.survey(&self.logits, self.columns.clone(), &questions);
        }
        questions
            .iter()
            .map(|(subject, question)| Ok(self.piece_of(subject)?.answer(question)))
            .collect()
    }

    /// Returns the subject's logits on the host. The first call copies them and applies its ops.
    fn piece_of<'s>(&self, subject: &'s Subject<'_>) -> Result<&'s Piece, Error> {
        let SubjectState { part, piece } = &*subject.0;
        if let Some(piece) = piece.get() {
            return Ok(piece);
        }
        let own = self.logits.gather(&[part.row], &Device::Cpu)?.flatten_all()?.to_vec1()?;
        Ok(piece.get_or_init(|| Piece::new(&own, self.columns.start, &part.ops)))
    }
}
