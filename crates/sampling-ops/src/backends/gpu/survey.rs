//! Questions about a shard, answered on its card.

use std::ops::Range;

use super::encode::encode_survey;
use super::launch::{Builder, Kept};
use super::{Gpu, sites};
use crate::program::by_rank;
use crate::program::record::{DRAWN, HEADER, LISTING_HEADER, NAN};
use crate::program::survey::{Answer, Part, Question, Surveyor, blocks_of};
use crate::{BLOCK, Error, Logits};

impl Surveyor for Gpu {
    fn survey(
        &self,
        logits: &Logits<'_>,
        columns: Range<usize>,
        questions: &[(&Part<'_>, &Question)],
    ) -> Result<Vec<Answer>, Error> {
        // The kernel counts ids from the border of the shard's first block.
        let (border, blocks) = (blocks_of(&columns).start * BLOCK, blocks_of(&columns).len());
        let record_len = |question: &Question| {
            let masses = if question.wants_masses { blocks } else { 0 };
            HEADER + LISTING_HEADER + question.named.len() + 2 * question.leaders + masses
        };
        let rows: Vec<usize> = questions.iter().map(|(part, _)| part.row).collect();
        let sites = sites::of_logits(logits, &rows, self.0.reads_anywhere())?;
        let tokens = columns.start - border..columns.start - border + logits.vocab_size();
        let mut builder = Builder::new(logits.device(), tokens, questions.len(), Kept::Nothing);
        for ((part, question), site) in questions.iter().zip(&sites) {
            let encode =
                |words: &mut Vec<u32>| encode_survey(part, question, border..columns.end, words);
            builder.add((part.row, site), None, record_len(question), encode);
        }

        let mut records = &(self.0.launch(builder.finish()?)?.records)()?[..];
        let answers = questions.iter().map(|(_, question)| {
            let record;
            (record, records) = records.split_at(record_len(question));
            answer(record, question, border as u32)
        });
        Ok(answers.collect::<Result<_, _>>()?)
    }
}

fn answer(record: &[f32], question: &Question, border: u32) -> candle_core::Result<Answer> {
    match record[0] {
        DRAWN => {}
        NAN => {
            return Ok(Answer {
                first_nan: Some(border + record[1] as u32),
                ..Answer::blank(question)
            });
        }
        _ => candle_core::bail!("the kernel could not survey a shard"),
    }
    let (header, rest) = record[HEADER..].split_at(LISTING_HEADER);
    let (named, rest) = rest.split_at(question.named.len());
    let (ranks, masses) = rest.split_at(2 * question.leaders);
    let ranks = ranks
        .iter()
        .zip(&ranks[question.leaders..])
        .filter(|&(_, &logit)| logit > f32::NEG_INFINITY);
    let mut leaders: Vec<(u32, f32)> =
        ranks.map(|(&id, &logit)| (border + id as u32, logit)).collect();
    leaders.sort_unstable_by(by_rank);
    let (count, max) = (header[1] as u32, header[2]);
    Ok(Answer {
        first_nan: None,
        max,
        masses: masses.to_vec(),
        leaders,
        named: named.to_vec(),
        count,
    })
}
