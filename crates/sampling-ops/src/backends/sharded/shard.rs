//! One rank's columns, and its answers about them.

use std::cell::OnceCell;
use std::ops::Range;
use std::rc::Rc;

use candle_core::Device;

use super::piece::Piece;
use crate::program::op::Op;
use crate::program::survey::{Answer, Part, Question, Surveyor};
use crate::{Error, Logits};

/// A part of a row, with its logits once the host has had to work them out.
#[derive(Clone)]
pub(super) struct Subject<'a>(Rc<(Part<'a>, OnceCell<Piece>)>);

impl<'a> Subject<'a> {
    pub(super) fn new(row: usize, ops: Vec<Op<'a>>) -> Self {
        Self(Rc::new((Part { row, ops }, OnceCell::new())))
    }
}

/// A round's words are written twice: first to learn its questions, so that one launch answers them all.
#[derive(Default)]
pub(super) struct Inquiry<'a> {
    questions: Vec<(Subject<'a>, Question)>,
    /// `None` the first time.
    answers: Option<std::vec::IntoIter<Answer>>,
    /// Among the answers since it was last taken.
    pub(super) first_nan: Option<u32>,
}

impl<'a> Inquiry<'a> {
    pub(super) fn ask(&mut self, subject: &Subject<'a>, question: Question) -> Answer {
        let answer = self
            .answers
            .as_mut()
            .and_then(Iterator::next)
            .unwrap_or_else(|| Answer::blank(&question));
        self.questions.extend(self.answers.is_none().then(|| (subject.clone(), question)));
        self.first_nan = self.first_nan.or(answer.first_nan);
        answer
    }

    /// If this fails, every answer is blank.
    pub(super) fn answer(&mut self, shard: &Shard<'_>) -> Result<(), Error> {
        self.answers = Some(Vec::new().into_iter());
        if !self.questions.is_empty() && !shard.columns.is_empty() {
            self.answers = Some(shard.answers(&self.questions)?.into_iter());
        }
        Ok(())
    }
}

pub(super) struct Shard<'a> {
    pub(super) logits: Logits<'a>,
    pub(super) columns: Range<usize>,
    /// Without one, the rows are copied to the host.
    pub(super) surveyor: Option<&'a dyn Surveyor>,
}

impl Shard<'_> {
    fn answers(&self, questions: &[(Subject<'_>, Question)]) -> Result<Vec<Answer>, Error> {
        if let Some(surveyor) = self.surveyor {
            let questions: Vec<_> =
                questions.iter().map(|(subject, question)| (&subject.0.0, question)).collect();
            return surveyor.survey(&self.logits, self.columns.clone(), &questions);
        }
        let answer = |(Subject(subject), question): &(Subject<'_>, Question)| {
            let (Part { row, ops }, piece) = &**subject;
            let mut own = Vec::new();
            if piece.get().is_none() {
                own = self.logits.gather(&[*row], &Device::Cpu)?.flatten_all()?.to_vec1()?;
            }
            Ok(piece.get_or_init(|| Piece::new(&own, self.columns.start, ops)).answer(question))
        };
        questions.iter().map(answer).collect()
    }
}
