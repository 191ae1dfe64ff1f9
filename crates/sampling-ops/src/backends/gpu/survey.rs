//! Answering questions about one rank's shard on its card, so that the shard is never copied to the
//! host.
//!
//! Each question becomes one job, and one step of the kernel answers them all. A job's record is
//! the usual header, then a listing, and then the blocks' masses if the question wants them.

use std::ops::Range;

use super::encode::encode_survey;
use super::launch::{Builder, JobRows, Kept};
use super::{Gpu, sites};
use crate::program::by_rank;
use crate::program::record::{DRAWN, HEADER, LISTING_HEADER, NAN};
use crate::program::survey::{Answer, Part, Question, Surveyor, blocks_of};
use crate::{BLOCK, Error, Logits};

/// The place of the status in a record's header.
const STATUS: usize = 0;
/// The place of the token in a record's header. With the status `NAN`, it is the first NaN token.
const TOKEN: usize = 1;
/// The place in a listing's header of the number of logits that reach the question's `least`.
const COUNT: usize = 1;
/// The place in a listing's header of the shard's maximum.
const MAX: usize = 2;

impl Surveyor for Gpu {
    fn survey(
        &self,
        logits: &Logits<'_>,
        columns: Range<usize>,
        questions: &[(&Part<'_>, &Question)],
    ) -> Result<Vec<Answer>, Error> {
        // The kernel counts ids from the start of the shard's first block, so that its blocks are
        // those of the whole row.
        let blocks = blocks_of(&columns);
        let border = blocks.start * BLOCK;
        let record_len = |question: &Question| {
            let masses = if question.wants_masses { blocks.len() } else { 0 };
            HEADER + LISTING_HEADER + question.named.len() + 2 * question.leaders + masses
        };
        let rows: Vec<usize> = questions.iter().map(|(part, _)| part.row).collect();
        let sites = sites::of_logits(logits, &rows, self.0.reads_anywhere())?;
        let first_token = columns.start - border;
        let tokens = first_token..first_token + logits.vocab_size();
        let mut builder = Builder::new(logits.device(), tokens, questions.len(), Kept::Nothing);
        for ((part, question), site) in questions.iter().zip(&sites) {
            let encode =
                |words: &mut Vec<u32>| encode_survey(part, question, border..columns.end, words);
            let rows = JobRows { number: part.row, own: site, second: None, draft: None };
            builder.add(rows, record_len(question), encode);
        }

        let queued = self.0.launch(builder.finish()?)?;
        let records = (queued.records)()?;
        let mut unread = &records[..];
        let mut answers = Vec::with_capacity(questions.len());
        for (_, question) in questions {
            let (record, rest) = unread.split_at(record_len(question));
            answers.push(read_answer(record, question, border as u32)?);
            unread = rest;
        }
        Ok(answers)
    }
}

/// Reads the answer to `question` from its record. `border` is the id, in the whole row, of the
/// token that the kernel calls 0.
fn read_answer(record: &[f32], question: &Question, border: u32) -> candle_core::Result<Answer> {
    match record[STATUS] {
        DRAWN => {}
        NAN => {
            let first_nan = Some(border + record[TOKEN] as u32);
            return Ok(Answer { first_nan, ..Answer::blank(question) });
        }
        _ => candle_core::bail!("the kernel could not survey a shard"),
    }
    let (header, rest) = record[HEADER..].split_at(LISTING_HEADER);
    let (named, rest) = rest.split_at(question.named.len());
    let (leader_ids, rest) = rest.split_at(question.leaders);
    let (leader_logits, masses) = rest.split_at(question.leaders);

    // The kernel writes the leaders in any order, and leaves −∞ in the places that it does not use.
    let mut leaders = Vec::new();
    for (&id, &logit) in leader_ids.iter().zip(leader_logits) {
        if logit > f32::NEG_INFINITY {
            leaders.push((border + id as u32, logit));
        }
    }
    leaders.sort_unstable_by(by_rank);
    Ok(Answer {
        first_nan: None,
        max: header[MAX],
        masses: masses.to_vec(),
        leaders,
        named: named.to_vec(),
        count: header[COUNT] as u32,
    })
}
