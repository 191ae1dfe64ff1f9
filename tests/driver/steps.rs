//! What a step asks of the driver, and what it waits for.

use candle_core::cuda::cudarc::driver::sys::CUgraphInstantiate_flags;
use candle_core::cuda::cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
use candle_core::{DType, Device, Tensor};
use sampling_engine::sharded::{Collective, ShardedSampler};
use sampling_engine::speculation::{Acceptance, Draft, Drafter, Relaxed};
use sampling_engine::{Batch, BoxError, Error, Sampler, SamplingParams, SamplingPath};

use crate::stand_in::{Calls, is_alone, take_counts};
use crate::{draw, one_row};

/// All that a small step asks of the driver, once its card has had one as large.
const STEP: Calls = Calls {
    launches: 2,
    candles_launches: 0,
    uploads: 0,
    downloads: 0,
    copies: 0,
    allocations: 0,
    pinned_allocations: 0,
    waits: 1,
    modules: 0,
};

#[test]
#[ignore = "needs the stand-in driver"]
fn a_small_step_is_two_launches_and_no_copy_and_submit_does_not_wait() {
    if !is_alone(|| ()) {
        return;
    }
    let (sampler, device) = (Sampler::new(3), Device::new_cuda(0).unwrap());
    let (logits, sequences) = one_row(&device);
    sampler.warm_up(&device).unwrap();
    take_counts();

    let pending = sampler.submit(&logits, &sequences, &[]).unwrap();
    assert_eq!(take_counts().calls, Calls { allocations: 1, waits: 0, ..STEP });
    assert_eq!(pending.wait(&sequences).unwrap().remove(0).unwrap().token, 1);
    assert_eq!(take_counts().calls, Calls { waits: 1, ..Calls::default() });

    // A list of rows is read in place too.
    let (rows, both) = ([logits.clone(), one_row(&device).0], [&sequences[0]; 2]);
    take_counts();
    sampler.sample_with(&rows[..], both, &[]).unwrap();
    assert_eq!(take_counts().calls, STEP);

    // Tokens that go into the caller's tensor need no allocation.
    let input = Tensor::zeros(4, DType::U32, &device).unwrap();
    take_counts();
    let pending = sampler.submit_into(&logits, &sequences, &[], &input).unwrap();
    assert_eq!(take_counts().calls, Calls { waits: 0, ..STEP });
    drop(pending);
    assert_eq!(input.to_vec1::<u32>().unwrap(), [1, 0, 0, 0]);

    // A large step has one copy in each direction.
    let (many_rows, many) = (logits.repeat((400, 1)).unwrap(), [&sequences[0]; 400]);
    sampler.sample(&many_rows, many).unwrap();
    take_counts();
    assert!(
        sampler
            .sample(&many_rows, many)
            .unwrap()
            .iter()
            .all(|row| row.as_ref().unwrap().token == 1)
    );
    assert_eq!(take_counts().calls, Calls { uploads: 1, downloads: 1, ..STEP });
}

#[test]
#[ignore = "needs the stand-in driver"]
fn drafts_and_their_verification_are_submitted_without_a_wait_and_block_verification_reads_back_no_row()
 {
    if !is_alone(|| ()) {
        return;
    }
    const WIDTH: usize = 5000;
    let (sampler, device) = (Sampler::new(WIDTH), Device::new_cuda(0).unwrap());
    let row = Vec::from_iter((0..WIDTH).map(|id| -((id * 7919 % WIDTH) as f32).sqrt()));
    let logits = Tensor::new(vec![row; 3], &device).unwrap();
    let draft_row = logits.narrow(0, 0, 1).unwrap();
    let mut sequence = sampler.sequence(&SamplingParams::default(), &[1]).unwrap();
    let mut drafter = Drafter::new(&sequence).with_probabilities();
    sampler.warm_up(&device).unwrap();

    take_counts();
    let queued = [0, 1].map(|ahead| sampler.submit_draft(&draft_row, [&drafter], ahead).unwrap());
    assert_eq!(take_counts().calls.waits, 0);
    for pending in queued {
        pending.wait([&mut drafter]).unwrap().remove(0).unwrap();
    }
    let draft = drafter.into_draft();
    let mut batch = Batch::new();
    batch.push_draft(&sequence, 0..1, &draft).unwrap();

    let drafts = [draft.clone().acceptance(Acceptance::Rejection)];
    take_counts();
    let pending = sampler.submit_verify(&logits, &batch, [&mut sequence], &drafts, &[]).unwrap();
    assert_eq!(take_counts().calls, Calls { allocations: 1, waits: 0, ..STEP });
    drop(pending);

    take_counts();
    let verified =
        sampler.verify(&logits, &batch, [&mut sequence], &[draft.acceptance(Acceptance::Block)]);
    assert_eq!((verified.unwrap().tokens().len(), take_counts().calls.downloads), (3, 0));
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_verification_is_one_step_and_reads_back_no_distribution() {
    if !is_alone(|| ()) {
        return;
    }
    const WIDTH: usize = 5000;
    let (sampler, device) = (Sampler::new(WIDTH), Device::new_cuda(0).unwrap());
    let peaked =
        |height: f32| Vec::from_iter((0..WIDTH).map(|id| if id == 9 { height } else { 0.0 }));
    let logits = Tensor::new(vec![peaked(40.0); 10], &device).unwrap();
    let drafted_from = Tensor::new(peaked(1.0), &device).unwrap();
    let params =
        SamplingParams::builder().top_p(0.9).presence_penalty(0.1).logprobs(2).build().unwrap();
    sampler.warm_up(&device).unwrap();

    for acceptance in
        [Acceptance::Match, Acceptance::Rejection, Acceptance::Relaxed(Relaxed::default())]
    {
        let mut sequences = [1, 2].map(|token| sampler.sequence(&params, &[token]).unwrap());
        let draft = |tokens: [u32; 4]| {
            Draft::new(tokens)
                .acceptance(acceptance)
                .with_probabilities(vec![drafted_from.clone(); 4])
        };
        let (drafts, mut batch) = ([draft([9; 4]), draft([9, 9, 77, 9])], Batch::new());
        sequences
            .iter()
            .zip(&drafts)
            .for_each(|(it, draft)| batch.push_draft(it, 0..1, draft).unwrap());
        take_counts();
        let verified = sampler.verify(&logits, &batch, &mut sequences, &drafts).unwrap();
        let counts = take_counts();
        // The relaxed rule has two jobs for each position, whose words need an upload.
        assert!(counts.calls.uploads <= 1, "{counts:?}");
        assert_eq!(Calls { uploads: 0, ..counts.calls }, STEP, "{acceptance:?}");
        assert_eq!((verified.offsets(), verified.tokens()), (vec![0, 5, 8], vec![9; 8]));
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn one_real_row_fills_the_card_and_is_read_about_once() {
    if !is_alone(|| ()) {
        return;
    }
    const WIDTH: usize = 131_072;
    let (sampler, device) = (Sampler::new(WIDTH), Device::new_cuda(0).unwrap());
    let real = runner::logits_file::read("tests/data/logits/xlmr.safetensors".as_ref()).unwrap();
    let row = real.get(0).unwrap().to_dtype(DType::BF16).unwrap().to_device(&device).unwrap();
    let params = SamplingParams::builder().temperature(0.8).top_k(40).top_p(0.95).build().unwrap();
    sampler.warm_up(&device).unwrap();
    take_counts();
    sampler.sample(&row, [&sampler.sequence(&params, &[]).unwrap()]).unwrap().remove(0).unwrap();
    let counts = take_counts();
    assert!(
        counts.groups >= 128 && (1.0..=1.15).contains(&(counts.loads as f64 / WIDTH as f64)),
        "{counts:?}"
    );
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_shard_stays_on_its_card() {
    if !is_alone(|| ()) {
        return;
    }
    const WIDTH: usize = 100_000;
    struct Alone;
    impl Collective for Alone {
        fn rank(&self) -> usize {
            0
        }
        fn ranks(&self) -> usize {
            1
        }
        fn all_gather(&mut self, own: &[u8], all: &mut [u8]) -> Result<(), BoxError> {
            all.copy_from_slice(own);
            Ok(())
        }
    }
    let device = Device::new_cuda(0).unwrap();
    let row = Vec::from_iter((0..WIDTH).map(|id| -((id * 7919 % WIDTH) as f32).sqrt()));
    let logits = Tensor::new(row, &device).unwrap();
    let mut sharded = ShardedSampler::new(Sampler::new(WIDTH), Alone, 0..WIDTH).unwrap();
    sharded.sampler().warm_up(&device).unwrap();
    let plain = || SamplingParams::builder().temperature(0.8);
    for params in [plain(), plain().top_p(0.9), plain().top_k(40).logprobs(5)] {
        let sequence = sharded.sequence(&params.build().unwrap(), &[]).unwrap();
        let wanted = sharded.sampler().sample(&logits, [&sequence]).unwrap().remove(0).unwrap();
        take_counts();
        let got = sharded.sample(&logits, [&sequence], &[]).unwrap().remove(0).unwrap();
        assert!(
            got.token == wanted.token && take_counts().downloaded_bytes < 4 * WIDTH as u64 / 100
        );
    }
    assert_eq!(sharded.sampler().row_counts().cpu, 0);
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_call_during_graph_capture_is_refused_before_it_queues_anything() {
    if !is_alone(|| ()) {
        return;
    }
    let device = Device::new_cuda(0).unwrap();
    let (stream, (logits, sequences)) =
        (device.as_cuda_device().unwrap().cuda_stream(), one_row(&device));
    take_counts();
    stream.begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
    for path in [SamplingPath::Fused, SamplingPath::Host] {
        let sampler = Sampler::builder(3).path(path).build();
        assert!(matches!(sampler.sample(&logits, &sequences), Err(Error::Capturing)));
        assert!(matches!(sampler.submit(&logits, &sequences, &[]), Err(Error::Capturing)));
        assert!(matches!(sampler.warm_up(&device), Err(Error::Capturing)));
    }
    assert_eq!(take_counts().calls, Calls::default());
    stream.end_capture(CUgraphInstantiate_flags(0)).unwrap();
    assert_eq!(draw(&Sampler::new(3), &device).unwrap(), 1);
}

#[test]
#[ignore = "needs the stand-in driver"]
fn wait_waits_for_nothing_that_was_queued_later() {
    if !is_alone(|| ()) {
        return;
    }
    let (sampler, device) = (Sampler::new(3), Device::new_cuda(0).unwrap());
    let (logits, sequences) = one_row(&device);
    let pending = sampler.submit(&logits, &sequences, &[]).unwrap();
    let stream = device.as_cuda_device().unwrap().cuda_stream();
    let _later = logits.copy().unwrap();
    let later = stream.record_event(None).unwrap();
    pending.wait(&sequences).unwrap();
    assert!(!later.is_complete());
}

#[test]
#[ignore = "needs the stand-in driver"]
fn no_step_waits_for_other_work_however_large_or_many_the_steps_are() {
    if !is_alone(|| ()) {
        return;
    }
    const WIDTH: usize = 2000;
    let device = Device::new_cuda(0).unwrap();
    let stream = device.as_cuda_device().unwrap().cuda_stream();
    let sampler = Sampler::builder(WIDTH).max_logprobs(WIDTH).build();
    let params = SamplingParams::builder().logprobs(WIDTH).build().unwrap();
    let sequence = sampler.sequence(&params, &[]).unwrap();
    let row = Tensor::zeros((1, WIDTH), DType::F32, &device).unwrap();
    sampler.warm_up(&device).unwrap();

    // Each batch has more records than any before it has had room for.
    for rows in [20, 40, 80] {
        let sequences = vec![&sequence; rows];
        let logits = row.repeat((rows, 1)).unwrap();
        let forward_pass = stream.record_event(None).unwrap();
        take_counts();
        let pending = sampler.submit(&logits, sequences.clone(), &[]).unwrap();
        assert_eq!(take_counts().calls.pinned_allocations, 1);
        assert!(!forward_pass.is_complete());

        let next_forward_pass = stream.record_event(None).unwrap();
        pending.wait(sequences).unwrap();
        assert!(!next_forward_pass.is_complete());
    }

    // Each of these is dropped while the card still has its workspace.
    let forward_pass = stream.record_event(None).unwrap();
    for _ in 0..40 {
        drop(sampler.submit(&row, [&sequence], &[]).unwrap());
    }
    assert!(!forward_pass.is_complete());
}
