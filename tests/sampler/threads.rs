//! Which threads a batch's rows run on.

use std::sync::{Arc, Mutex};

use candle_core::{DType, Device, Tensor};
use sampling_engine::{Place, Sampler};

use crate::params;

#[test]
fn a_callers_stage_stays_on_the_calling_thread_in_a_batch_that_is_spread() {
    const ROWS: usize = 16;
    const WIDTH: usize = 40_000;
    let sampler = Sampler::new(WIDTH);
    let marked = params("seed: 1\nwatermarking_config: {hashing_key: 5}");
    let mut sequences =
        Vec::from_iter((0..ROWS as u32).map(|row| sampler.sequence(&marked, &[row]).unwrap()));
    let threads = Arc::new(Mutex::new(Vec::new()));
    for sequence in sequences.iter_mut().step_by(4) {
        let threads = threads.clone();
        sequence.add_stage(Place::Last, move |_| {
            threads.lock().unwrap().push(std::thread::current().id());
            Ok(())
        });
    }

    let logits = Tensor::zeros((ROWS, WIDTH), DType::F32, &Device::Cpu).unwrap();
    let together = sampler.sample(&logits, &sequences).unwrap();
    assert_eq!(*threads.lock().unwrap(), [std::thread::current().id(); ROWS / 4]);
    for (sample, sequence) in together.into_iter().zip(&sequences) {
        assert_eq!(sample, sampler.sample(&logits.get(0).unwrap(), [sequence]).unwrap().remove(0));
    }
}
