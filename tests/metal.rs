//! The Metal launcher, through what only the stand-in can count or break.

#[path = "../benches/sampling/filter_list.rs"]
mod filter_list;

use std::sync::{Mutex, MutexGuard, PoisonError};

use candle_core::{DType, Device, Tensor};
use objc2_metal::stand_in::{Counts, Launches, fail_next_commit, take_counts};
use sampling_engine::{Sampler, SamplingParams, Sequence};

const BOTH_LAUNCHES: Launches = Launches { ours: 2, candles: 0 };

struct Setup {
    sampler: Sampler,
    device: Device,
    sequences: [Sequence; 1],
    /// The card's workspaces serve every device, so tests that count their buffers take turns.
    _turn: MutexGuard<'static, ()>,
}

impl Setup {
    /// A greedy sequence of three tokens, on a device that has its kernel and no queued work.
    fn new() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let sampler = Sampler::builder(3).strict_gpu(true).build();
        let device = Device::new_metal(0).unwrap();
        let greedy = SamplingParams::builder().temperature(0.0).build().unwrap();
        let sequences = [sampler.sequence(&greedy, &[]).unwrap()];
        sampler.warm_up(&device).unwrap();
        Self { sampler, device, sequences, _turn }
    }

    fn row_that_favours(&self, token: usize) -> Tensor {
        Tensor::from_iter((0..3).map(|id| f32::from(id == token)), &self.device).unwrap()
    }

    fn draw(&self, logits: &Tensor) -> u32 {
        self.sampler.sample(logits, &self.sequences).unwrap().remove(0).unwrap().token
    }
}

#[test]
fn a_step_is_two_launches_and_one_wait_and_makes_no_buffer() {
    let setup = Setup::new();
    let logits = setup.row_that_favours(1);
    setup.draw(&logits);
    take_counts();
    assert_eq!(setup.draw(&logits), 1);
    let step =
        Counts { launches: BOTH_LAUNCHES, committed: BOTH_LAUNCHES, waits: 1, ..Counts::default() };
    assert_eq!(take_counts(), step);
}

#[test]
fn submit_starts_its_work_and_the_forward_pass_before_it_and_does_not_wait() {
    let setup = Setup::new();
    // candle's command buffer is full after 50 uses, so these leave it at every level.
    for earlier_ops in 0..=51 {
        let mut logits = setup.row_that_favours(2);
        take_counts();
        for _ in 0..earlier_ops {
            logits = (logits + 1.0).unwrap();
        }
        let pending = setup.sampler.submit(&logits, &setup.sequences, &[]).unwrap();
        let counts = take_counts();
        assert_eq!(counts.committed, Launches { ours: 2, candles: earlier_ops });
        assert_eq!(counts.waits, 0);
        assert_eq!(pending.wait(&setup.sequences).unwrap().remove(0).unwrap().token, 2);
    }
}

#[test]
fn a_command_buffer_that_fails_gives_an_error_and_never_an_earlier_steps_token() {
    let setup = Setup::new();
    setup.draw(&setup.row_that_favours(1));
    let logits = setup.row_that_favours(2);

    fail_next_commit();
    let error = setup.sampler.sample(&logits, &setup.sequences).unwrap_err();
    assert!(error.to_string().contains("asked the stand-in to fail"), "{error}");

    // After a submit the failure is not the last command buffer's, so candle does not report it.
    setup.draw(&setup.row_that_favours(1));
    fail_next_commit();
    let pending = setup.sampler.submit(&logits, &setup.sequences, &[]).unwrap();
    let error = pending.wait(&setup.sequences).unwrap_err();
    assert!(error.to_string().contains("did not run the sampling kernel"), "{error}");
    assert_eq!(setup.draw(&logits), 2);
}

#[test]
fn every_wait_frees_candles_idle_buffers_and_so_a_step_does() {
    let setup = Setup::new();
    let logits = setup.row_that_favours(0);
    let buffers_made_by_an_op = || {
        take_counts();
        logits.to_dtype(DType::F16).unwrap();
        take_counts().buffers
    };
    assert_eq!([buffers_made_by_an_op(), buffers_made_by_an_op()], [1, 0]);
    // docs/gpu.md says so. If a later candle keeps its buffers, that page is out of date.
    setup.draw(&logits);
    assert_eq!(buffers_made_by_an_op(), 1);
}

#[test]
fn the_stand_in_converts_between_all_the_types_of_a_models_weights() {
    let setup = Setup::new();
    let values = Tensor::new(&[[0.1f32, -3.3], [1000.7, 0.0]], &Device::Cpu).unwrap();
    let types = [DType::F32, DType::F16, DType::BF16];
    for (from, to) in types.into_iter().flat_map(|from| types.map(|to| (from, to))) {
        let on_cpu = values.to_dtype(from).unwrap();
        let [wanted, got] = [&Device::Cpu, &setup.device].map(|device| {
            let whole = on_cpu.to_device(device).unwrap();
            [whole.t().unwrap(), whole].map(|tensor| {
                let converted = tensor.to_dtype(to).unwrap().to_dtype(DType::F32).unwrap();
                converted.to_vec2::<f32>().unwrap()
            })
        });
        assert_eq!(got, wanted, "{from:?} to {to:?}");
    }
}

#[test]
fn a_filter_is_at_most_three_launches_and_no_wait() {
    let setup = Setup::new();
    let logits = Tensor::from_iter((0..5000).map(|at| (at % 101) as f32), &setup.device).unwrap();
    let logits = logits.reshape((2, 2500)).unwrap();
    sampling_engine::filters::greedy(&logits).unwrap();
    for filter in filter_list::all(&logits, &[3, 4, 5, 6, 7]).unwrap() {
        take_counts();
        (filter.fast)(&logits).unwrap();
        let (name, counts) = (filter.name, take_counts());
        assert_eq!(counts.waits, 0, "{name}");
        if name != filter_list::SYNTH_ID {
            assert_eq!([counts.launches.candles, counts.blits], [0, 0], "{name}");
            // Beside the one upload, the buffers are the scratch and up to two outputs.
            assert!(counts.launches.ours <= 3 && counts.buffers <= 4, "{name}: {counts:?}");
        }
        (filter.plain)(&logits).unwrap();
        let counts = take_counts();
        assert_eq!((counts.launches.ours, counts.waits), (0, 0), "the plain form of {name}");
    }
}
