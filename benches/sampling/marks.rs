//! What a watermark or guidance adds to top-k 40.

use anyhow::Result;
use candle_core::Tensor;
use sampling_engine::RowEdits;

use crate::contestants::{edited, fused};
use crate::table::{Table, number, verdict};
use crate::timing::race;
use crate::{read, workloads};

pub fn print_table(wide: &Tensor) -> Result<()> {
    let (row, other) = (wide.get(0)?.force_contiguous()?, wide.get(1)?.force_contiguous()?);
    let values = row.to_vec1::<f32>()?;
    let history = workloads::history(&values);
    let table = Table::start(
        "Added to top-k 40, on the wide row",
        "setting",
        &["added", "reads", "at most", "target"],
    );
    let keys: Vec<u32> = (1..=30).collect();
    for (name, setting, most_reads) in [
        ("SynthID, 30 keys", format!("watermarking_config: {{ngram_len: 5, keys: {keys:?}}}"), 3.0),
        ("keyed Gumbel draw", "watermark_config: {key: 42}".to_owned(), 3.0),
        ("green list", "watermarking_config: {context_width: 1}".to_owned(), f64::NAN),
        ("guidance", "guidance_scale: 1.5\nnegative_prompt_ids: [1]".to_owned(), 12.0),
    ] {
        let edits = (name == "guidance").then(|| RowEdits::new().unconditional(&other));
        let [plain, marked, read] = race([
            fused(&workloads::parse("top_k: 40")?, row.clone(), &history)?,
            edited(
                &workloads::parse(&format!("top_k: 40\n{setting}"))?,
                row.clone(),
                &history,
                edits,
            )?,
            read::contestant(&values),
        ])?;
        let reads = (marked - plain) / read;
        let target = if most_reads.is_nan() { String::new() } else { verdict(reads <= most_reads) };
        table.line(
            name,
            &[number(marked - plain, 1), number(reads, 1), number(most_reads, 0), target],
        );
    }
    Ok(())
}
