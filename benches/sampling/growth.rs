//! What ten times the batch or the history costs.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use crate::contestants::{fused, mixed_batch, with_values};
use crate::table::{Table, number, times, verdict};
use crate::timing::race;
use crate::{read, workloads};

/// So small that the history is nearly all of the work.
const TINY_VOCAB_SIZE: usize = 256;

/// Ten times the work may take 30% more than ten times as long, or than a bare read comes to when
/// it outgrows a cache. Quadratic growth would be a hundredfold.
pub fn is_linear(growth: f64, read_growth: f64) -> bool {
    growth <= 1.3 * read_growth.max(10.0)
}

pub fn print_table(wide: &Tensor) -> Result<()> {
    let headings = ["small", "tenfold", "growth", "linear"];
    let table = Table::start("Ten times the batch or the history", "what grows", &headings);
    let line = |name: &str, [small, large]: [f64; 2], read_growth: f64| {
        let is_met = is_linear(large / small, read_growth);
        table.line(
            name,
            &[number(small, 0), number(large, 0), times(large / small), verdict(is_met)],
        );
    };

    let (small, large) = (workloads::batch_of(36, wide)?, workloads::batch_of(360, wide)?);
    let [few, many, few_reads, many_reads] = with_values(&small, |few| {
        with_values(&large, |many| {
            let [few_reads, many_reads] = [few, many].map(read::contestant);
            race([mixed_batch(&small)?, mixed_batch(&large)?, few_reads, many_reads])
        })
    })?;
    line("36 mixed rows", [few, many], many_reads / few_reads);

    let row = Tensor::new(wide.get(wide.dim(0)? - 1)?.to_vec1::<f32>()?, &Device::Cpu)?;
    let penalties = workloads::parse("repetition_penalty: 1.1\nfrequency_penalty: 0.1\ntop_k: 40")?;
    let after = |length: usize| {
        fused(&penalties, row.clone(), &workloads::history_of(length, &row.to_vec1()?))
    };
    line("penalties, 10,000 tokens", race([after(10_000)?, after(100_000)?])?, f64::NAN);

    // Repetitive histories make a naive search quadratic.
    let row = Tensor::zeros(TINY_VOCAB_SIZE, DType::F32, &Device::Cpu)?;
    for (name, settings) in [
        ("DRY", "dry_multiplier: 0.8"),
        ("3-gram", "no_repeat_ngram_size: 3"),
        ("5000-gram", "no_repeat_ngram_size: 5000"),
    ] {
        let params = workloads::parse(settings)?;
        for period in [1, 7] {
            let after = |length: usize| {
                let history: Vec<u32> = (0..period).cycle().take(length).collect();
                fused(&params, row.clone(), &history)
            };
            let name = format!("{name}, 10,000 tokens, period {period}");
            line(&name, race([after(10_000)?, after(100_000)?])?, f64::NAN);
        }
    }
    Ok(())
}
