//! How memory grows. The allocator counts for the whole process, so this is one test in a program
//! of its own.

use std::mem::ManuallyDrop;

use candle_core::{DType, Device, Tensor};
use peak_alloc::PeakAlloc;
use rayon::ThreadPoolBuilder;
use sampling_engine::{Dialect, Sampler, SamplingParams};

#[global_allocator]
static MEMORY: PeakAlloc = PeakAlloc;

/// The most bytes that the sequences and one call take, on new threads, which have no scratch yet.
fn peak(settings: &str, vocab: usize, batch: usize, history: usize, threads: usize) -> usize {
    // A flat row is the worst case: top-p lists every token.
    let logits = Tensor::zeros((batch, vocab), DType::F32, &Device::Cpu).unwrap();
    let params = SamplingParams::parse(settings, Dialect::Native).unwrap().params;
    let prompt: Vec<u32> = (0..vocab as u32).cycle().take(history).collect();
    let sampler = Sampler::new(vocab);
    let measure = || {
        rayon::broadcast(|_| ());
        MEMORY.reset_peak_usage();
        let before = MEMORY.current_usage();
        let sequences: Vec<_> =
            (0..batch).map(|_| sampler.sequence(&params, &prompt).unwrap()).collect();
        assert!(sampler.sample(&logits, &sequences).unwrap().iter().all(Result::is_ok));
        MEMORY.peak_usage() - before
    };
    // A thread that ended would free its scratch during a later measurement, so none does.
    let pool = ManuallyDrop::new(ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    pool.install(measure)
}

#[test]
fn memory_is_linear_and_scratch_is_per_thread() {
    const TOP_P: &str = "top_p: 0.9";
    const HISTORY: &str = "repetition_penalty: 1.1\ndry_multiplier: 0.8\nno_repeat_ngram_size: 3";
    const BYTES_PER_ROW: usize = 8192;
    let assert_linear = |what, small: usize, tenfold: usize| {
        println!("{what}: {small} bytes, and {tenfold} for ten times as much");
        assert!(small < tenfold && tenfold <= 11 * small);
    };

    let one_row = peak(TOP_P, 250_000, 1, 0, 1);
    assert_linear("vocabulary", peak(TOP_P, 25_000, 1, 0, 1), one_row);
    assert_linear("batch", peak(TOP_P, 100, 100, 0, 1), peak(TOP_P, 100, 1000, 0, 1));
    let after = |history| peak(HISTORY, 250_000, 1, history, 1);
    assert_linear("history", after(20_000), after(200_000));

    for threads in [1, 2] {
        let bytes = peak(TOP_P, 250_000, 40, 0, threads);
        println!("40 rows on {threads} threads: {bytes} bytes");
        assert!(bytes <= threads * one_row + 40 * BYTES_PER_ROW);
    }
}
