//! What it costs to keep a draft's probabilities, and to verify a draft against them.

use anyhow::{Result, ensure};
use candle_core::Tensor;
use sampling_engine::speculation::{Acceptance, Draft, Drafter};
use sampling_engine::{Batch, Sampler, Sequence};

use crate::table::{Table, number, times};
use crate::timing::{Contestant, mean_over_rows, race};
use crate::workloads;

/// The tokens of one draft. Their rows are all alive at once, as they are in a runner.
const DRAFT_LENGTH: usize = 4;

pub fn print_table(logits: &Tensor) -> Result<()> {
    let sampler = Sampler::new(logits.dim(1)?);
    let table = Table::start(
        &format!("A drafted token among {} logits", logits.dim(1)?),
        "workload",
        &["plain", "with q", "ratio", "and verified"],
    );
    for workload in workloads::all()? {
        let sequence = sampler.sequence(&workload.params, &[1])?;
        let round_times = mean_over_rows(logits, |row| {
            let (sampler, sequence) = (&sampler, &sequence);
            let contestants: [Contestant<'_>; 3] = [
                Box::new(|| draft(sampler, row, Drafter::new(sequence)).map(drop)),
                Box::new(|| {
                    draft(sampler, row, Drafter::new(sequence).with_probabilities()).map(drop)
                }),
                Box::new(|| draft_and_verify(sampler, row, sequence)),
            ];
            race(contestants)
        })?;
        let [plain, kept, verified] = round_times.map(|time| time / DRAFT_LENGTH as f64);
        table.line(
            workload.name,
            &[number(plain, 1), number(kept, 1), times(kept / plain), number(verified, 0)],
        );
    }
    Ok(())
}

fn draft(sampler: &Sampler, row: &Tensor, mut drafter: Drafter) -> Result<Draft> {
    for _ in 0..DRAFT_LENGTH {
        sampler.draft(row, [&mut drafter])?.remove(0)?;
    }
    Ok(drafter.into_draft())
}

/// The model's rows are the draft model's, so every token is accepted and every position is read.
fn draft_and_verify(sampler: &Sampler, row: &Tensor, sequence: &Sequence) -> Result<()> {
    let drafter = Drafter::new(sequence).with_probabilities();
    let drafts = [draft(sampler, row, drafter)?.acceptance(Acceptance::Rejection)];
    let mut batch = Batch::new();
    batch.push_draft(sequence, 0..1, &drafts[0])?;
    let rows = vec![row.clone(); batch.tokens()];
    let verdict =
        sampler.verify(&rows, &batch, [&mut sequence.clone()], &drafts)?.rows.remove(0)?;
    ensure!(verdict.accepted == DRAFT_LENGTH, "a token of the model's own draft was rejected");
    Ok(())
}
